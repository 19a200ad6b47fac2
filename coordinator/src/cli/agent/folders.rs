//! Finds the agent in folders as `make dist` writes them, and checks it without running it.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use muster_proto::Digest;
use muster_proto::digest::checksums;
use semver::Version;

use crate::text_file;

const PROGRAM: &str = "muster-agent";
/// An agent has its version after this text, up to a zero byte.
const VERSION_MARK: &str = "@(#)muster-agent ";
const MAX_BYTES: u64 = 512 << 20;

pub(super) struct Program {
    pub path: PathBuf,
    pub digest: Digest,
    pub version: Version,
    /// As agents report it.
    pub architecture: &'static str,
}

/// All have the same version, and each has another architecture.
pub(super) fn read(folders: &[PathBuf]) -> anyhow::Result<Vec<Program>> {
    let mut programs: Vec<Program> = Vec::new();
    for folder in folders {
        let program = read_one(folder)?;
        for other in &programs {
            let both = format!("{} and {}", other.path.display(), program.path.display());
            ensure!(
                other.version == program.version,
                "{both} are of the versions {} and {}; give folders of one release",
                other.version,
                program.version
            );
            ensure!(
                other.architecture != program.architecture,
                "{both} are both for {}; give one folder for each architecture",
                program.architecture
            );
        }
        programs.push(program);
    }
    Ok(programs)
}

fn read_one(folder: &Path) -> anyhow::Result<Program> {
    let unreadable = |path: &Path| {
        format!(
            "cannot read {}; give a folder that `make dist` has written, or an unpacked release",
            path.display()
        )
    };
    let list = folder.join("SHA256SUMS");
    let text = text_file::read(&list).with_context(|| unreadable(&list))?;
    let Some((_, digest)) = checksums(&text).find(|(name, _)| *name == PROGRAM) else {
        bail!(
            "{} does not list {PROGRAM}; use the one from the release's archive",
            list.display()
        );
    };

    let path = folder.join(PROGRAM);
    let shown = path.display();
    let metadata = std::fs::metadata(&path).with_context(|| unreadable(&path))?;
    ensure!(
        metadata.is_file() && metadata.len() <= MAX_BYTES,
        "{shown} is not a file of at most 512 MiB, so it is no agent"
    );
    let bytes = std::fs::read(&path).with_context(|| unreadable(&path))?;
    ensure!(
        Digest::of(&bytes) == digest,
        "{shown} does not have the checksum in SHA256SUMS; download or build it again"
    );
    let architecture = architecture_of(&bytes)
        .with_context(|| format!("{shown} is not a Linux program for x86_64 or aarch64"))?;
    let version = version_of(&bytes).with_context(|| {
        format!("{shown} is not an agent, or is from before `agent upgrade`; use a later release's")
    })?;
    Ok(Program {
        path,
        digest,
        version,
        architecture,
    })
}

/// An ELF header has the machine's number at byte 18.
fn architecture_of(bytes: &[u8]) -> Option<&'static str> {
    match (bytes.get(..4)?, bytes.get(18..20)?) {
        (b"\x7fELF", [62, 0]) => Some("x86_64"),
        (b"\x7fELF", [183, 0]) => Some("aarch64"),
        _ => None,
    }
}

fn version_of(bytes: &[u8]) -> Option<Version> {
    memchr::memmem::find_iter(bytes, VERSION_MARK).find_map(|start| {
        let rest = &bytes[start + VERSION_MARK.len()..];
        let text = std::ffi::CStr::from_bytes_until_nul(rest).ok()?;
        text.to_str().ok()?.parse().ok()
    })
}
