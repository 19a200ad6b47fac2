//! Keeps the bucket in step with the folder, and brings snapshots back from it.

use std::collections::BTreeMap;

use tokio::task::block_in_place;

use super::{Archive, ArchiveError, Hold, Settings, lock, retention, usable};
use crate::snapshots::{Bucket, BucketListing, Found, SnapshotReader};

impl Archive {
    /// Asks the bucket what it has, and remembers that. `None` if the spec has no bucket.
    pub(super) async fn list_bucket(
        &self,
        settings: &Settings,
    ) -> Result<Option<(Bucket, BTreeMap<String, Found>)>, ArchiveError> {
        let Some(access) = &settings.bucket else {
            *lock(&self.0.bucket) = BucketListing::default();
            return Ok(None);
        };
        let known = {
            let mut remembered = lock(&self.0.bucket);
            remembered.forget_unless_of(access);
            remembered.clone()
        };
        let bucket = Bucket::open(access)?;
        let listing = bucket.list(&settings.secrets, &known).await?;
        let found = listing.found();
        *lock(&self.0.bucket) = listing;
        Ok(Some((bucket, found)))
    }

    /// Copies the newest snapshot that the bucket lacks. If it lacks none, deletes those beyond
    /// `keep` instead. Returns whether the bucket has changed.
    pub(super) async fn advance_bucket(
        &self,
        bucket: &Bucket,
        in_bucket: &BTreeMap<String, Found>,
        settings: &Settings,
    ) -> Result<bool, ArchiveError> {
        let mut obstacle = None;
        for name in self.missing_from_bucket(in_bucket, settings) {
            if let Some(Err(problem)) = in_bucket.get(&name)
                && !problem.is_damage()
            {
                obstacle.get_or_insert(ArchiveError::Unusable {
                    what: format!("{name} is not copied, since the bucket's object of that name"),
                    problem: problem.clone(),
                });
                continue;
            }
            match self.open_verified(&name, settings).await {
                Ok(file) => bucket.put(&file).await?,
                // It was deleted or damaged after the folder was read.
                Err(ArchiveError::Unknown(_) | ArchiveError::Unusable { .. }) => continue,
                Err(other) => return Err(other),
            }
            tracing::info!("copied the snapshot {name} to the bucket");
            return Ok(true);
        }

        let copies = Vec::from_iter(usable(in_bucket.clone()));
        let mut old = retention::deletable(&copies, settings);
        old.retain(|name| !block_in_place(|| self.0.folder.is_held(name)));
        for name in &old {
            bucket.delete(name).await?;
            tracing::info!("deleted {name} from the bucket, since it is beyond `snapshots.keep`");
        }
        obstacle.map_or(Ok(!old.is_empty()), Err)
    }

    /// Newest first, and without those that retention would delete from the bucket at once.
    fn missing_from_bucket(
        &self,
        in_bucket: &BTreeMap<String, Found>,
        settings: &Settings,
    ) -> Vec<String> {
        let is_copied = |name: &str| in_bucket.get(name).is_some_and(Result::is_ok);
        let mut missing = Vec::from_iter(usable(self.0.folder.found()));
        missing.retain(|snapshot| settings.owns(snapshot) && !is_copied(&snapshot.name));
        missing.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.taken));

        let mut all = Vec::from_iter(usable(in_bucket.clone()));
        all.extend(missing.iter().cloned());
        let surplus = retention::surplus(&all, settings);
        let names = missing.into_iter().map(|snapshot| snapshot.name);
        names.filter(|name| !surplus.contains(name)).collect()
    }

    /// Puts the bucket's copy into the folder.
    pub(super) async fn download(
        &self,
        name: &str,
        settings: &Settings,
    ) -> Result<SnapshotReader, ArchiveError> {
        let unknown = || ArchiveError::Unknown(name.to_owned());
        let what = format!("the bucket's copy of {name}");
        let (bucket, mut found) = self.list_bucket(settings).await?.ok_or_else(unknown)?;
        if let Err(problem) = found.remove(name).ok_or_else(unknown)? {
            return Err(ArchiveError::Unusable { what, problem });
        }
        let size = bucket.size(name).await?;
        let incoming = self.begin(size).await?;
        bucket.download(name, size, &mut incoming.file()).await?;
        let committed = self.commit(incoming, what, Hold::No, settings).await;
        if let Err(ArchiveError::Unusable { problem, .. }) = &committed
            && problem.is_damage()
        {
            lock(&self.0.bucket).condemn(name, problem.clone());
        }
        committed?;
        tracing::info!("got the snapshot {name} from the bucket");
        self.open_file(name, settings).await
    }
}
