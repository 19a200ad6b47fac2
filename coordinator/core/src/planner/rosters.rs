//! The lists of a pool's nodes that templates can read. A list exists only once it is whole.

use std::collections::BTreeSet;

use muster_proto::PoolName;

use super::admission::adoption;
use super::context::{Context, EnrolledNode};
use super::{Planner, addons};
use crate::model::Applied;
use crate::render::cache::RenderCache;
use crate::render::rehearsal;
use crate::render::templates::Rosters;

#[derive(Clone)]
pub(crate) struct PoolRosters {
    /// The pools that the spec's templates look at.
    pools: BTreeSet<PoolName>,
    rosters: Rosters,
    /// Set when the rosters, or anything else that the cluster's templates see, may have changed.
    is_stale: bool,
    /// It serves the applied spec and these rosters.
    cache: RenderCache,
    /// Set when either has changed, which may have left results in the cache that nobody needs.
    is_cache_new: bool,
}

impl PoolRosters {
    pub fn new(applied: &Applied) -> Self {
        let pools = rehearsal::pools_in_templates(&applied.spec, &applied.inputs);
        Self {
            pools,
            rosters: Rosters::new(),
            is_stale: true,
            cache: RenderCache::default(),
            is_cache_new: false,
        }
    }

    pub fn cache(&self) -> &RenderCache {
        &self.cache
    }

    /// A preview must not call this, since it shares the results with the planner that it copies.
    pub fn tidy_cache(&mut self) {
        if std::mem::take(&mut self.is_cache_new) {
            self.cache.drop_unused();
        }
    }

    pub fn get(&self) -> &Rosters {
        &self.rosters
    }

    pub fn follow_spec(&mut self, applied: &Applied) {
        self.pools = rehearsal::pools_in_templates(&applied.spec, &applied.inputs);
        self.cache = self.cache.for_new_spec();
        self.is_cache_new = true;
        self.invalidate();
    }

    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Call this when a node of this pool has a new address.
    pub fn note_new_address(&mut self, pool: &PoolName) {
        self.is_stale |= self.pools.contains(pool);
    }
}

impl Planner {
    /// Makes the rosters again if they are stale, and with them the add-ons.
    pub(super) fn update_rosters(&mut self) {
        let cx = &mut self.context;
        if !std::mem::take(&mut cx.rosters.is_stale) {
            return;
        }
        let rosters = make(cx);
        if rosters != cx.rosters.rosters {
            cx.rosters.rosters = rosters;
            cx.rosters.cache = cx.rosters.cache.for_new_rosters();
            cx.rosters.is_cache_new = true;
            cx.fleet.invalidate_all();
        }
        let rendered = addons::render(cx);
        cx.addons.set_rendered(rendered);
    }
}

/// The nodes of a pool, or `None` while it is short of its count or more may be about to return.
pub(super) fn complete_pool<'a>(
    cx: &'a Context,
    pool: &'a PoolName,
) -> Option<impl Iterator<Item = EnrolledNode<'a>>> {
    let count = cx.spec().pools.get(pool)?.count;
    if cx.fleet.pool_size(pool) < count || adoption::is_under_way_in(cx, pool) {
        return None;
    }
    Some(cx.nodes().filter(move |node| node.record.pool == *pool))
}

fn make(cx: &Context) -> Rosters {
    let roster = |pool: &PoolName| {
        let nodes: Vec<_> = complete_pool(cx, pool)?
            .filter_map(|node| Some((node.name.clone(), node.record.address?)))
            .collect();
        let count = cx.spec().pools.get(pool)?.count;
        (nodes.len() >= count as usize).then(|| (pool.clone(), nodes))
    };
    cx.rosters.pools.iter().filter_map(roster).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_address_matters_only_in_a_pool_that_a_template_lists() {
        let text = "version: 1\nname: test\nkubernetes: {distro: none}\npools: {a: {}, b: {}}\n\
                    host: {files: {/etc/a: {template: true, content: '{{ pools.a[0].name }}'}}}";
        let spec = crate::check("spec", text, &[]).unwrap().spec;
        let applied = Applied {
            generation: 1,
            ..Applied::placeholder(spec)
        };
        let mut rosters = PoolRosters {
            is_stale: false,
            ..PoolRosters::new(&applied)
        };
        rosters.note_new_address(&"b".parse().unwrap());
        assert!(!rosters.is_stale);
        rosters.note_new_address(&"a".parse().unwrap());
        assert!(rosters.is_stale);
    }
}
