//! The snapshots in an S3 bucket. Each is one object, with the same bytes as its file.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use muster_core::model::Inputs;
use muster_core::spec::{self, Spec};
use muster_proto::{Secret, tls};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{
    ClientOptions, GetOptions, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutPayload, RetryConfig,
};
use prost::bytes::Bytes;
use tokio::task::block_in_place;
use tokio_stream::StreamExt;

use super::format::{CHUNK_BYTES, HEAD_BYTES, Layout, SnapshotError, file_name, name_of_file};
use super::listing::{Found, is_lasting};
use super::reader::SnapshotReader;
use super::s3_error;
use crate::secrets::Secrets;

/// One part is in memory at a time. S3 takes 10,000 parts of at least 5 MiB.
const PART_BYTES: u64 = 8 << 20;
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// For one request, so a part must go out at 30 kB/s or more.
const REQUEST_LIMIT: Duration = Duration::from_secs(300);
/// For a request with no large body.
const QUESTION_LIMIT: Duration = Duration::from_secs(30);
/// These bridge a hiccup. After an outage, the caller begins again.
const RETRIES: usize = 4;

/// Where a cluster's bucket is, and the keys for it.
#[derive(Clone, PartialEq)]
pub struct BucketAccess {
    settings: spec::Bucket,
    prefix: String,
    access_key: Secret,
    secret_key: Secret,
}

impl BucketAccess {
    /// `None` if the spec has no bucket, or `inputs` lacks its keys.
    pub fn of(spec: &Spec, inputs: &Inputs) -> Option<Self> {
        let settings = spec.snapshots.as_ref()?.s3.clone()?;
        let secret = |name: &str| Some(inputs.secrets.get(name)?.0.clone());
        Some(Self {
            prefix: settings.folder(&spec.name),
            access_key: secret(&settings.access_key)?,
            secret_key: secret(&settings.secret_key)?,
            settings,
        })
    }

    fn failure(&self, action: &str, cause: String) -> BucketError {
        let spec::Bucket { url, bucket, .. } = &self.settings;
        BucketError::Service {
            action: action.to_owned(),
            bucket: format!("{bucket} at {url}"),
            cause,
        }
    }

    fn explain(&self, action: &str, error: &object_store::Error) -> BucketError {
        let keys = [&self.access_key, &self.secret_key];
        self.failure(action, s3_error::explain(error, &keys))
    }
}

/// No message holds a key.
#[derive(Debug, thiserror::Error)]
pub enum BucketError {
    #[error("cannot {action} the bucket {bucket}: {cause}")]
    Service {
        action: String,
        bucket: String,
        cause: String,
    },
    #[error("the snapshot's file {0}")]
    Source(#[from] SnapshotError),
    #[error("cannot write the snapshot's file: {0}")]
    Target(#[from] io::Error),
}

/// The objects that are named like snapshots, by those names.
#[derive(Clone, Default)]
pub struct BucketListing {
    of: Option<BucketAccess>,
    objects: BTreeMap<String, (ObjectMeta, Found)>,
}

impl BucketListing {
    pub fn found(&self) -> BTreeMap<String, Found> {
        self.objects
            .iter()
            .map(|(name, (_, found))| (name.clone(), found.clone()))
            .collect()
    }

    /// Empties a listing of another bucket than this one.
    pub fn forget_unless_of(&mut self, access: &BucketAccess) {
        if self.of.as_ref() != Some(access) {
            *self = Self::default();
        }
    }

    /// Notes what a download has shown. It is forgotten when the object changes.
    pub fn condemn(&mut self, name: &str, problem: Arc<SnapshotError>) {
        if let Some((_, found)) = self.objects.get_mut(name) {
            *found = Err(problem);
        }
    }
}

pub struct Bucket {
    access: BucketAccess,
    store: AmazonS3,
}

impl Bucket {
    /// Sends nothing yet. The keys are always given, so no metadata service is ever asked for any.
    pub fn open(access: &BucketAccess) -> Result<Self, BucketError> {
        if access.access_key.expose().contains(char::is_control) {
            let cause = "its access key has a line break; give that secret the key alone";
            return Err(access.failure("use", cause.into()));
        }
        // The HTTP client takes the process's provider. This fails only if there is one already.
        let _ = (*tls::provider()).clone().install_default();
        let settings = &access.settings;
        let url = settings.url.to_string();
        let is_plain_http = url.starts_with("http://");
        let options = ClientOptions::new()
            .with_allow_http(is_plain_http)
            // Without this, a machine that has no CA certificates could not use HTTP either.
            .with_no_system_certificates(is_plain_http)
            .with_connect_timeout(CONNECT_LIMIT)
            .with_timeout(REQUEST_LIMIT);
        let retry = RetryConfig {
            max_retries: RETRIES,
            retry_timeout: REQUEST_LIMIT * RETRIES as u32,
            ..RetryConfig::default()
        };
        let store = AmazonS3Builder::new()
            .with_endpoint(url)
            .with_bucket_name(&settings.bucket)
            .with_region(settings.signing_region())
            .with_access_key_id(access.access_key.expose())
            .with_secret_access_key(access.secret_key.expose())
            .with_client_options(options)
            .with_retry(retry)
            // Not every service that speaks S3 can delete in bulk.
            .with_disable_bulk_delete(true)
            .build()
            .map_err(|error| access.explain("use", &error))?;
        Ok(Self {
            access: access.clone(),
            store,
        })
    }

    fn path(&self, name: &str) -> Path {
        Path::from(format!("{}/{}", self.access.prefix, file_name(name)))
    }

    /// Awaits a request that should be answered at once.
    async fn ask<T>(
        &self,
        action: &str,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, BucketError> {
        match tokio::time::timeout(QUESTION_LIMIT, request).await {
            Ok(answer) => answer.map_err(|error| self.access.explain(action, &error)),
            Err(_) => Err(self.access.failure(action, "it does not answer".into())),
        }
    }

    /// Reads the header of each object, unless `known` has it and the object is unchanged.
    pub async fn list(
        &self,
        secrets: &Secrets,
        known: &BucketListing,
    ) -> Result<BucketListing, BucketError> {
        let prefix = Path::from(self.access.prefix.as_str());
        let listed = self.store.list_with_delimiter(Some(&prefix));
        let mut listing = BucketListing {
            of: Some(self.access.clone()),
            objects: BTreeMap::new(),
        };
        for object in self.ask("list", listed).await?.objects {
            let Some(name) = object.location.filename().and_then(name_of_file) else {
                continue;
            };
            let name = name.to_owned();
            let found = match known.objects.get(&name) {
                Some((same, found)) if *same == object && is_lasting(found) => found.clone(),
                _ => self.read_header(&name, object.size, secrets).await?,
            };
            listing.objects.insert(name, (object, found));
        }
        Ok(listing)
    }

    async fn read_header(
        &self,
        name: &str,
        size: u64,
        secrets: &Secrets,
    ) -> Result<Found, BucketError> {
        let path = self.path(name);
        let read = async {
            if size == 0 {
                return Ok(Ok(Default::default()));
            }
            match self.store.get_range(&path, 0..size.min(HEAD_BYTES)).await {
                // One object that is gone or locked must not hide the others.
                Err(
                    error @ (object_store::Error::NotFound { .. }
                    | object_store::Error::PermissionDenied { .. }),
                ) => Ok(Err(self.access.explain("read it in", &error))),
                other => other.map(Ok),
            }
        };
        let parsed = match self.ask(&format!("read {name} in"), read).await? {
            Ok(head) => Layout::parse(&head, size, secrets),
            Err(refusal) => Err(io::Error::other(refusal.to_string()).into()),
        };
        Ok(match parsed {
            Ok(layout) if layout.snapshot.name == name => Ok(layout.snapshot),
            Ok(layout) => Err(SnapshotError::Misnamed(layout.snapshot.name).into()),
            Err(problem) => Err(problem.into()),
        })
    }

    /// The object appears whole or not at all. Each request is signed with its content's SHA-256.
    pub async fn put(&self, file: &SnapshotReader) -> Result<(), BucketError> {
        let name = &file.snapshot().name;
        let action = format!("copy {name} to");
        let path = self.path(name);
        if file.length() <= PART_BYTES {
            let put = self.store.put(&path, read_part(file, 0)?).await;
            put.map_err(|error| self.access.explain(&action, &error))?;
            return Ok(());
        }
        let mut upload = self.ask(&action, self.store.put_multipart(&path)).await?;
        let sent = self.send_parts(&action, file, upload.as_mut()).await;
        if sent.is_err() {
            // If this fails too, the parts stay until the bucket's own rules delete them.
            let _ = self.ask(&action, upload.abort()).await;
        }
        sent
    }

    async fn send_parts(
        &self,
        action: &str,
        file: &SnapshotReader,
        upload: &mut dyn MultipartUpload,
    ) -> Result<(), BucketError> {
        let failed = |error| self.access.explain(action, &error);
        for index in 0..file.length().div_ceil(PART_BYTES) {
            let part = read_part(file, index)?;
            upload.put_part(part).await.map_err(failed)?;
        }
        upload.complete().await.map_err(failed)?;
        Ok(())
    }

    /// Of the object, in bytes.
    pub async fn size(&self, name: &str) -> Result<u64, BucketError> {
        let path = self.path(name);
        let action = format!("read {name} in");
        Ok(self.ask(&action, self.store.head(&path)).await?.size)
    }

    /// Writes the object's first `size` bytes, which the caller must verify.
    pub async fn download(
        &self,
        name: &str,
        size: u64,
        target: &mut (impl Write + Send),
    ) -> Result<(), BucketError> {
        let action = format!("read {name} in");
        let failed = |error| self.access.explain(&action, &error);
        let path = self.path(name);
        // One request for each part, so that a cut costs little and no request takes long.
        for start in (0..size).step_by(PART_BYTES as usize) {
            let options = GetOptions::new().with_range(Some(start..size.min(start + PART_BYTES)));
            let answer = self
                .ask(&action, self.store.get_opts(&path, options))
                .await?;
            let mut pieces = answer.into_stream();
            while let Some(piece) = pieces.next().await {
                let piece = piece.map_err(failed)?;
                block_in_place(|| target.write_all(&piece))?;
            }
        }
        Ok(())
    }

    pub async fn delete(&self, name: &str) -> Result<(), BucketError> {
        let path = self.path(name);
        self.ask(&format!("delete {name} from"), self.store.delete(&path))
            .await
    }
}

/// A part is a list of small pieces, since the allocator would keep a large block for each thread.
fn read_part(file: &SnapshotReader, index: u64) -> Result<PutPayload, SnapshotError> {
    let start = index * PART_BYTES;
    let end = file.length().min(start + PART_BYTES);
    let pieces = (start..end)
        .step_by(CHUNK_BYTES as usize)
        .map(|offset| file.read_sealed(offset).map(Bytes::from));
    block_in_place(|| pieces.collect())
}
