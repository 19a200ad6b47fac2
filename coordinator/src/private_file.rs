//! Writes a file that only its owner may read, so that a crash leaves the old content or the new.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

pub fn replace(path: &Path, content: &str) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(folder)?.sync_all()
}
