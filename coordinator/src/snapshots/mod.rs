//! Snapshots of the cluster as files: their format, their checks, and the bucket that gets copies.
//! The server and the command line both use these.

mod bucket;
mod content;
mod format;
mod listing;
mod reader;
mod s3_error;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod writer;

use std::io;

pub use bucket::{Bucket, BucketAccess, BucketError, BucketListing};
pub use content::ContentError;
pub use format::{MAX_FILE_BYTES, SnapshotError, file_name, is_valid_name, name_of_file};
pub use listing::{Found, describe, is_lasting, list};
pub use reader::SnapshotReader;
pub use writer::{SnapshotWriter, WriteError};

/// Runs file work that may take long, without holding up other tasks.
pub async fn off_thread<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work)
        .await
        .map_err(io::Error::from)?
}
