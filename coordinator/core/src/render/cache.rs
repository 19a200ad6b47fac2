//! What renderers remember, so that a template runs again only when something that it reads has changed.
//!
//! Nothing here can change a result. A result is kept under a digest of the template and of every
//! value that the template is given.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use muster_proto::Digest;
use muster_proto::v1::Text;

use super::file_set::SharedStep;
use super::layout::{Entry, Layout};
use super::parsed::Template;
use super::variables::{RosterValues, SpecValues};

/// A node whose facts keep changing must not fill the memory.
const GENERATION_BYTES: usize = 256 << 20;
/// About what a result takes beside its text.
const RESULT_BYTES: usize = 512;

/// It serves one spec and one set of rosters. Its clones share what it holds.
#[derive(Clone, Default)]
pub struct RenderCache {
    pub(super) of_spec: Arc<OfSpec>,
    pub(super) of_rosters: Arc<OfRosters>,
    pub(super) results: Arc<Results>,
}

#[derive(Default)]
pub(super) struct OfSpec {
    pub values: OnceLock<SpecValues>,
    has_canal_config: OnceLock<bool>,
    /// By their text.
    pub templates: Table<String, Arc<Template>>,
    /// The files of each entry of `host.files`, by the keys that lead to it.
    pub entries: Table<String, Result<Arc<Vec<Entry>>, &'static str>>,
    /// By the layers that have files.
    pub layouts: Table<String, Arc<Layout>>,
}

#[derive(Default)]
pub(super) struct OfRosters {
    pub values: OnceLock<RosterValues>,
    /// Stands for a layout's templates and all that they read but the node, by the layers and the
    /// endpoint. It is `None` while one of them waits for something.
    pub templates_digests: Table<String, Option<Digest>>,
}

/// These outlast a spec, and the planner shares them with its previews.
#[derive(Default)]
pub(super) struct Results {
    pub texts: Generations<Text>,
    pub files: Generations<SharedStep>,
    /// The files of all of a node's templates, which spares a look for each.
    pub file_lists: Generations<Vec<Arc<SharedStep>>>,
    pub work: AtomicU64,
}

impl RenderCache {
    pub(crate) fn for_new_spec(&self) -> Self {
        Self {
            results: self.results.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn for_new_rosters(&self) -> Self {
        Self {
            of_rosters: Arc::default(),
            ..self.clone()
        }
    }

    /// Drops the results that have not been used since the call before. Call it when every node is
    /// about to be planned again.
    pub(crate) fn drop_unused(&self) {
        lock(&self.results.texts.0).begin_generation();
        lock(&self.results.file_lists.0).begin_generation();
        lock(&self.results.files.0).begin_generation();
    }

    /// Whether one of the spec's files has settings for RKE2's Canal.
    pub(crate) fn has_canal_config(&self) -> &OnceLock<bool> {
        &self.of_spec.has_canal_config
    }

    /// About how many instructions the templates have run so far.
    pub(crate) fn work(&self) -> u64 {
        self.results.work.load(Ordering::Relaxed)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A map whose values are made when they are first asked for.
pub(super) struct Table<K, V>(Mutex<HashMap<K, V>>);

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V: Clone> Table<K, V> {
    /// No lock is held while `make` runs, so that a preview never holds up the planner.
    pub fn get_or_make<Q>(&self, key: &Q, make: impl FnOnce() -> V) -> V
    where
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        K: Borrow<Q>,
    {
        if let Some(known) = lock(&self.0).get(key) {
            return known.clone();
        }
        let made = make();
        lock(&self.0).entry(key.to_owned()).or_insert(made).clone()
    }
}

/// What a template has given, or why it has failed.
pub(super) type Outcome<T> = Result<Arc<T>, Arc<str>>;

/// A result is dropped once it has gone unused for a whole generation, and no plan holds it.
pub(super) struct Generations<T>(Mutex<TwoGenerations<T>>);

struct TwoGenerations<T> {
    /// Each result has its size beside it.
    current: HashMap<Digest, (Outcome<T>, usize)>,
    current_bytes: usize,
    previous: HashMap<Digest, (Outcome<T>, usize)>,
}

impl<T> Default for Generations<T> {
    fn default() -> Self {
        Self(Mutex::new(TwoGenerations {
            current: HashMap::new(),
            current_bytes: 0,
            previous: HashMap::new(),
        }))
    }
}

impl<T> TwoGenerations<T> {
    fn begin_generation(&mut self) {
        let older = std::mem::replace(&mut self.previous, std::mem::take(&mut self.current));
        let is_held =
            |outcome: &Outcome<T>| outcome.as_ref().is_ok_and(|it| Arc::strong_count(it) > 1);
        let held = older
            .into_iter()
            .filter(|(_, (outcome, _))| is_held(outcome));
        self.previous.extend(held);
        self.current_bytes = 0;
    }

    fn insert(&mut self, key: Digest, outcome: Outcome<T>, bytes: usize) {
        if self.current_bytes > GENERATION_BYTES {
            self.begin_generation();
        }
        self.current_bytes += bytes + RESULT_BYTES;
        self.current.insert(key, (outcome, bytes));
    }
}

impl<T> Generations<T> {
    pub fn get(&self, key: Digest) -> Option<Outcome<T>> {
        let mut generations = lock(&self.0);
        if let Some((outcome, _)) = generations.current.get(&key) {
            return Some(outcome.clone());
        }
        let (outcome, bytes) = generations.previous.remove(&key)?;
        generations.insert(key, outcome.clone(), bytes);
        Some(outcome)
    }

    pub fn insert(&self, key: Digest, outcome: Outcome<T>, bytes: usize) {
        lock(&self.0).insert(key, outcome, bytes);
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::Facts;

    use super::*;
    use crate::model::{Inputs, Reason};
    use crate::render::templates::{Rosters, Scope, Subject};

    /// Renders for the node `name` of pool `a`, whose one node has this number in its address.
    /// Returns the text, and whether the template had to run.
    fn render(
        cache: &RenderCache,
        vars: &str,
        host: u8,
        name: &str,
        template: &str,
    ) -> (String, bool) {
        let text = format!(
            "version: 1\nname: test\nkubernetes: {{distro: none}}\nvars: {{{vars}}}\npools: {{a: {{}}}}"
        );
        let spec = crate::check("spec", &text, &[]).unwrap().spec;
        let (pool, name) = ("a".parse().unwrap(), name.parse().unwrap());
        let roster = vec![("first".parse().unwrap(), [10, 0, 0, host].into())];
        let rosters = Rosters::from([("a".parse().unwrap(), roster)]);
        let (inputs, facts) = (Inputs::default(), Facts::default());
        let endpoint = Err(Reason::Inspecting);
        let scope = Scope::with_cache(&spec, &inputs, endpoint, &rosters, cache.for_new_spec());
        let scope = scope.for_node(Subject {
            name: &name,
            pool: &pool,
            facts: &facts,
            address: Ok([10, 0, 0, 9].into()),
        });
        let before = cache.work();
        let text = scope.render("it", template).unwrap().expose();
        (text, cache.work() > before)
    }

    #[test]
    fn a_template_runs_again_only_when_something_that_it_reads_has_changed() {
        let cache = RenderCache::default();
        for (vars, host, name, expected, runs) in [
            ("x: 1, y: 1", 1, "n1", "1 n1", true),
            ("x: 1, y: 2", 2, "n1", "1 n1", false),
            ("x: 1, y: 2", 2, "n2", "1 n2", true),
            ("x: 2, y: 2", 2, "n2", "2 n2", true),
        ] {
            let rendered = render(&cache, vars, host, name, "{{ vars.x }} {{ node.name }}");
            assert_eq!(rendered, (expected.to_owned(), runs));
        }
    }

    #[test]
    fn a_hostfile_runs_once_for_all_nodes_though_its_loop_says_node() {
        let cache = RenderCache::default();
        let template = "{% for node in pools.a %}{{ node.name }} {{ node.address }}{% endfor %}";
        for (host, name, runs) in [(1, "n1", true), (1, "n2", false), (2, "n2", true)] {
            let expected = (format!("first 10.0.0.{host}"), runs);
            assert_eq!(render(&cache, "", host, name, template), expected);
        }
    }

    #[test]
    fn no_way_of_reading_a_value_gets_a_stale_result() {
        for template in [
            "{% if false %}{% set node = 1 %}{% set vars = 1 %}{% endif %}{{ node.name }}{{ vars.x }}",
            "{% set n = node %}{% set key = 'x' %}{{ n['name'] }}{{ vars[key] }}",
            "{% macro both() %}{{ node.name }}{{ vars['x'] }}{% endmacro %}{{ both() }}",
            "{{ (node | items | list)[4][1] }}{{ (vars | dictsort)[0][1] }}",
        ] {
            let cache = RenderCache::default();
            for (x, name) in [(1, "n1"), (1, "n2"), (2, "n2")] {
                let (text, _) = render(&cache, &format!("x: {x}"), 1, name, template);
                assert_eq!(text, format!("{name}{x}"), "{template}");
            }
        }
    }

    #[test]
    fn a_result_that_goes_unused_for_a_generation_is_dropped() {
        let cache = RenderCache::default();
        let runs = |template| render(&cache, "", 1, "n1", template).1;
        assert!(runs("{{ 1 }}") && runs("{{ 2 }}"));
        cache.drop_unused();
        assert!(!runs("{{ 1 }}"));
        cache.drop_unused();
        assert!(!runs("{{ 1 }}") && runs("{{ 2 }}"));
    }
}
