//! Gives a node the content that its own assignment names by a digest. No call passes through the control loop.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_core::model::PackIndex;
use muster_core::render::file_set::Referenced;
use muster_proto::Digest;
use muster_proto::v1::FetchRequest;

use super::transfer::{Content, Origin};
use crate::control::Outbox;

/// The outbox of each node that is connected, by the node's key.
#[derive(Clone, Default)]
pub struct Outboxes(Arc<Mutex<HashMap<Digest, Outbox>>>);

impl Outboxes {
    fn lock(&self) -> MutexGuard<'_, HashMap<Digest, Outbox>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, key: Digest, outbox: Outbox) {
        self.lock().insert(key, outbox);
    }

    /// Leaves the outbox of a newer stream with the same key.
    pub fn remove(&self, key: Digest, outbox: &Outbox) {
        let mut outboxes = self.lock();
        if outboxes.get(&key).is_some_and(|it| it.is_same_as(outbox)) {
            outboxes.remove(&key);
        }
    }

    /// `None` unless the request is for files of the spec, and the node with this key is to have them.
    pub fn find(&self, key: Digest, request: &FetchRequest, packs: &PackIndex) -> Option<Origin> {
        let outbox = self.lock().get(&key)?.clone();
        let find = |sha256: &String| {
            let digest = sha256.parse().ok()?;
            match outbox.referenced(digest)? {
                Referenced::InMemory(bytes) => Some(Content::InMemory(bytes)),
                Referenced::Pushed => packs.get(&digest).copied().map(Content::Packed),
            }
        };
        let wanted = std::iter::once(&request.sha256).chain(&request.more_sha256);
        wanted
            .map(find)
            .collect::<Option<_>>()
            .map(Origin::Contents)
    }
}
