//! The identities that a coordinator goes by now. It starts with the one in its user-data, which a
//! startup script writes again at each boot, and takes those of the store's secrets from there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use muster_proto::{Digest, Secret, secret};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::pki::{Identities, ServerIdentity};
use crate::private_file;

const FILE: &str = "identities.json";
const VERSION: u32 = 1;

#[derive(Clone)]
pub struct Keyring {
    identities: watch::Sender<Arc<Identities>>,
    /// Where rotated identities are kept, by a coordinator that needs one to open its store.
    file: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Saved {
    version: u32,
    active: Pem,
    other: Option<Pem>,
    old_ca: Digest,
    former: BTreeSet<Digest>,
}

#[derive(Serialize, Deserialize)]
struct Pem(#[serde(with = "secret::exposed")] Secret);

impl Keyring {
    pub fn in_memory(identities: Identities) -> Self {
        Self {
            identities: watch::Sender::new(identities.into()),
            file: None,
        }
    }

    /// The identities in the folder count instead of the given ones, if they have come from those.
    pub fn in_folder(given: Identities, state_dir: &Path) -> anyhow::Result<Self> {
        let file = state_dir.join(FILE);
        let saved = load(&file).with_context(|| {
            format!(
                "cannot use {}; delete it, and give this coordinator the present output of `muster identity`",
                file.display()
            )
        })?;
        let saved = saved.filter(|saved| given.iter().all(|identity| saved.knows(identity)));
        Ok(Self {
            file: Some(file),
            ..Self::in_memory(saved.unwrap_or(given))
        })
    }

    pub fn current(&self) -> Arc<Identities> {
        self.identities.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Identities>> {
        self.identities.subscribe()
    }

    /// The store must have these identities already.
    pub fn set(&self, identities: Arc<Identities>) {
        if let Some(file) = self.file.as_ref().filter(|_| identities.are_rotated())
            && let Err(error) = save(file, &identities)
        {
            tracing::error!(
                "cannot write {}: {error:#}; before this coordinator restarts, give it the present output of `muster identity`",
                file.display()
            );
        }
        self.identities.send_replace(identities);
    }
}

fn load(file: &Path) -> anyhow::Result<Option<Identities>> {
    if !file.try_exists()? {
        return Ok(None);
    }
    // The parser's message is dropped because it can quote a key.
    let saved: Saved = serde_json::from_slice(&std::fs::read(file)?)
        .ok()
        .context("it is damaged")?;
    ensure!(saved.version <= VERSION, "it is of a newer muster");
    let parse = |Pem(pem)| ServerIdentity::parse(&pem);
    let other = saved.other.map(parse).transpose()?;
    let identities = Identities::new(parse(saved.active)?, other, saved.old_ca, saved.former)?;
    Ok(Some(identities))
}

fn save(file: &Path, identities: &Identities) -> anyhow::Result<()> {
    let saved = Saved {
        version: VERSION,
        active: Pem(identities.active.pem.clone()),
        other: identities.other.as_ref().map(|it| Pem(it.pem.clone())),
        old_ca: identities.old_ca,
        former: identities.former.clone(),
    };
    let text = serde_json::to_string_pretty(&saved)?;
    Ok(private_file::replace(file, &text)?)
}
