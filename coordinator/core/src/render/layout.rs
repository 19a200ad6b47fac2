//! Which of `host.files` go where on a node. It is worked out once for all nodes that have the same layers.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use muster_proto::Digest;
use muster_proto::digest::Hasher;
use muster_proto::encoding::without_byte_order_mark;
use muster_proto::v1::step::Action;
use muster_proto::v1::{FileStep, FolderStep, Step};
use prost::Message;
use serde_json::json;

use super::file_set::{self, FileSet, SharedStep, Totals};
use super::files::{self, Body};
use super::parsed::Template;
use super::templates::{Filled, Keeping, Scope};
use super::{step, variables};
use crate::model::{Content, Reason};
use crate::spec::{Layer, Placement};

/// One file.
#[derive(Clone)]
pub(super) enum Entry {
    Fixed(Arc<SharedStep>),
    Template(Arc<FileTemplate>),
}

pub(super) struct FileTemplate {
    /// All but the content.
    file: FileStep,
    /// The digest of `file`.
    digest: Digest,
    template: Arc<Template>,
}

fn placing(file: FileStep) -> Step {
    step::named(files::step_name(&file.path), Action::File(file))
}

impl Entry {
    fn new(scope: &Scope, path: String, body: Body, placement: &Placement) -> Self {
        let text = str::from_utf8(body.bytes)
            .ok()
            .filter(|_| placement.template);
        let template = text.map(|text| scope.parse(without_byte_order_mark(text)));
        let is_secret = template.as_ref().is_some_and(|it| it.names.uses("secrets"));
        let usual = if body.executable { 0o755 } else { 0o644 };
        let usual = if is_secret { usual & 0o700 } else { usual };
        let mut file = FileStep {
            path,
            mode: placement.mode.map_or(usual, |mode| mode.0),
            owner: placement.owner.clone().unwrap_or_default(),
            ..FileStep::default()
        };
        if let Some(template) = template {
            return Self::Template(Arc::new(FileTemplate {
                digest: Digest::of(file.encode_to_vec()),
                file,
                template,
            }));
        }
        match body.pushed {
            Some(pushed) => file.reference = Some(file_set::reference_to(pushed)),
            None => file_set::set_content(&mut file, body.bytes),
        }
        Self::Fixed(Arc::new(SharedStep::new(placing(file), false)))
    }

    fn path(&self) -> &str {
        match self {
            Self::Fixed(step) => step.file().map_or("", |file| &file.path),
            Self::Template(template) => &template.file.path,
        }
    }
}

impl FileTemplate {
    fn render(&self, scope: &Scope) -> Result<Arc<SharedStep>, Reason> {
        let make = |filled: Filled| {
            let file = FileStep {
                content: Some(filled.text),
                ..self.file.clone()
            };
            SharedStep::new(placing(file), filled.has_read_node)
        };
        let keeping = Keeping {
            results: &scope.cache.results.files,
            purpose: self.digest.as_bytes(),
            make: &make,
        };
        let external_address = scope.external_address_for(&self.template)?;
        scope.fill_in(&self.file.path, &self.template, external_address, keeping)
    }
}

/// The names of the steps that write a layout's files.
pub(crate) struct StepNames {
    sorted: Vec<String>,
    digest: Digest,
}

impl StepNames {
    fn of(files: &[Entry]) -> Self {
        let sorted = Vec::from_iter(files.iter().map(|it| files::step_name(it.path())));
        Self {
            digest: Digest::of(sorted.join("\0")),
            sorted,
        }
    }

    pub fn sorted(&self) -> &[String] {
        &self.sorted
    }
}

impl PartialEq for StepNames {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

pub(crate) struct Layout {
    /// The pool's layout, if this has only the few files that one node lays over it.
    under: Option<Arc<Layout>>,
    folders: Vec<Arc<SharedStep>>,
    /// In the order of their paths.
    files: Vec<Entry>,
    /// The steps among `files` that are no templates, by their content.
    by_content: HashMap<Digest, Vec<Arc<SharedStep>>>,
    /// The names of the steps for `files`, or for the files of the layout under this one if there is one.
    pub(crate) shared_names: Arc<StepNames>,
    /// The fields from here on cover the layout under this one too.
    templates: Vec<Arc<FileTemplate>>,
    /// These two are of the steps that are no templates. A file that is covered still counts.
    pub(super) digest: Digest,
    pub(super) totals: Totals,
    /// Why an entry of `host.files` is left out.
    fault: Option<Reason>,
}

fn is_folder(scope: &Scope, placement: &Placement) -> bool {
    let source = placement.source.first();
    let content = source.and_then(|source| scope.inputs.sources.get(source));
    matches!(content, Some(Content::Folder(_)))
}

/// The files of one entry of `host.files`.
fn entries_of(
    scope: &Scope,
    layer: &Layer,
    path: &str,
    placement: &Placement,
) -> Result<Arc<Vec<Entry>>, &'static str> {
    let keys = format!("{} {path}", layer.path.join(" "));
    scope.cache.of_spec.entries.get_or_make(&keys, || {
        let files = files::resolve(placement, scope.inputs)?.files(path);
        let entry = |(path, body)| Entry::new(scope, path, body, placement);
        Ok(Arc::new(files.into_iter().map(entry).collect()))
    })
}

/// `files` has the other entries' files too, which may lie in this folder.
fn folder_step(path: &str, placement: &Placement, files: &BTreeMap<String, Entry>) -> Step {
    let prefix = format!("{path}/");
    let from_here = files.range(prefix.clone()..);
    let inside = from_here.map_while(|(file, _)| file.strip_prefix(&prefix));
    let folder = FolderStep {
        path: path.to_owned(),
        owner: placement.owner.clone().unwrap_or_default(),
        files: inside.map(str::to_owned).collect(),
        exclusive: placement.replace,
    };
    step::named(format!("folder:{path}"), Action::Folder(folder))
}

impl Layout {
    pub fn of(scope: &Scope) -> Arc<Self> {
        let with_files = scope.layers.iter().filter(|it| !it.host.files.is_empty());
        Self::of_layers(scope, &Vec::from_iter(with_files))
    }

    fn of_layers(scope: &Scope, layers: &[&Layer]) -> Arc<Self> {
        let names = Vec::from_iter(layers.iter().map(|layer| layer.path.join(" ") + ","));
        let make = || {
            if let [wider @ .., own] = layers
                && own.path.first() == Some(&"nodes")
            {
                let under = Self::of_layers(scope, wider);
                if under.has_room_for(scope, own) {
                    return Arc::new(Self::new(scope, &[own]).laid_over(under));
                }
            }
            Arc::new(Self::new(scope, layers))
        };
        let layouts = &scope.cache.of_spec.layouts;
        layouts.get_or_make(&names.concat(), make)
    }

    /// Whether the layer has only single files, and leaves this layout's folders as they are.
    fn has_room_for(&self, scope: &Scope, layer: &Layer) -> bool {
        let is_in_a_folder = |path: &str| {
            self.folders.iter().any(|step| match &step.brief().action {
                Some(Action::Folder(folder)) => Path::new(path).starts_with(&folder.path),
                _ => false,
            })
        };
        let mut placements = layer.host.files.iter();
        placements.all(|(path, placement)| !is_folder(scope, placement) && !is_in_a_folder(path))
    }

    fn laid_over(mut self, under: Arc<Self>) -> Self {
        let uncovered = under.templates.iter().filter(|it| !self.has(&it.file.path));
        let uncovered = Vec::from_iter(uncovered.cloned());
        self.templates.extend(uncovered);
        self.templates.sort_by(|a, b| a.file.path.cmp(&b.file.path));
        self.digest =
            Digest::of([*under.digest.as_bytes(), *self.digest.as_bytes()].as_flattened());
        self.totals = self.totals.with(under.totals);
        self.fault = self.fault.or_else(|| under.fault.clone());
        self.shared_names = under.shared_names.clone();
        self.under = Some(under);
        self
    }

    fn new(scope: &Scope, layers: &[&Layer]) -> Self {
        // A more particular layer's entry replaces a wider one's.
        let mut placements = BTreeMap::new();
        for layer in layers {
            for (path, placement) in &layer.host.files {
                placements.insert(path, (layer, placement));
            }
        }
        let mut fault = None;
        let mut files = BTreeMap::new();
        let mut folders = Vec::new();
        for (path, (layer, placement)) in placements {
            match entries_of(scope, layer, path, placement) {
                Ok(entries) => {
                    files.extend(entries.iter().map(|it| (it.path().to_owned(), it.clone())));
                }
                Err(why) => {
                    fault.get_or_insert(Reason::Template {
                        what: path.clone(),
                        fault: why.to_owned(),
                    });
                }
            }
            if is_folder(scope, placement) {
                folders.push((path, placement));
            }
        }
        let folder = |(path, placement): (&String, _)| {
            Arc::new(SharedStep::new(folder_step(path, placement, &files), false))
        };
        let folders = folders.into_iter().map(folder).collect();
        Self::summing_up(folders, files.into_values().collect(), fault)
    }

    fn summing_up(folders: Vec<Arc<SharedStep>>, files: Vec<Entry>, fault: Option<Reason>) -> Self {
        let mut fixed = Vec::from_iter(&folders);
        let mut templates = Vec::new();
        for entry in &files {
            match entry {
                Entry::Fixed(step) => fixed.push(step),
                Entry::Template(template) => templates.push(template.clone()),
            }
        }
        let mut by_content: HashMap<_, Vec<_>> = HashMap::new();
        let mut hasher = Hasher::default();
        let mut totals = Totals::default();
        for step in fixed {
            if let Some(digest) = step.referenced() {
                by_content.entry(digest).or_default().push(step.clone());
            }
            hasher.update(step.id().as_bytes());
            totals.add(step);
        }
        Self {
            under: None,
            shared_names: Arc::new(StepNames::of(&files)),
            folders,
            files,
            templates,
            by_content,
            digest: hasher.finish(),
            totals,
            fault,
        }
    }

    pub(super) fn folders(&self) -> &[Arc<SharedStep>] {
        &self.under.as_deref().unwrap_or(self).folders
    }

    /// In the order of their paths.
    pub(super) fn files(&self) -> impl Iterator<Item = &Entry> {
        let mut own = self.files.iter().peekable();
        let mut under = self.under.iter().flat_map(|it| &it.files).peekable();
        std::iter::from_fn(move || {
            let Some(next_own) = own.peek().map(|it| it.path()) else {
                return under.next();
            };
            if let Some(earlier) = under.next_if(|it| it.path() < next_own) {
                return Some(earlier);
            }
            under.next_if(|covered| covered.path() == next_own);
            own.next()
        })
    }

    pub(super) fn step_with_content(&self, digest: Digest) -> Option<&Arc<SharedStep>> {
        if let Some(own) = self.by_content.get(&digest) {
            return own.first();
        }
        let is_uncovered =
            |step: &&Arc<SharedStep>| step.file().is_none_or(|file| !self.has_own(&file.path));
        let under = self.under.as_ref()?.by_content.get(&digest)?;
        under.iter().find(is_uncovered)
    }

    /// The path of each file in order, whether or not it can be rendered yet.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.files().map(Entry::path)
    }

    /// The paths that may clash in this layout, though they do not in the one under it.
    pub fn new_paths(&self) -> Vec<&str> {
        let mut paths = Vec::from_iter(self.files.iter().map(Entry::path));
        let under = self.under.as_ref().map_or(&[][..], |it| &it.files);
        for own in &self.files {
            let prefix = format!("{}/", own.path());
            let from_here = &under[under.partition_point(|it| *it.path() < *prefix)..];
            let inside = from_here.iter().map(Entry::path);
            paths.extend(inside.take_while(|path| path.starts_with(&prefix)));
        }
        paths
    }

    fn has_own(&self, path: &str) -> bool {
        let found = self.files.binary_search_by(|it| it.path().cmp(path));
        found.is_ok()
    }

    pub fn has(&self, path: &str) -> bool {
        self.has_own(path) || self.under.as_ref().is_some_and(|under| under.has(path))
    }

    /// Stands for all the templates and for what they could read. `None` if there are none, or
    /// if something that one of them needs is not known.
    fn digest_of_inputs(&self, scope: &Scope) -> Option<Digest> {
        let node = scope.node.as_ref().filter(|_| !self.templates.is_empty())?;
        let layers = Vec::from_iter(scope.layers.iter().map(|layer| &layer.path));
        let context = format!("{layers:?} {:?}", scope.endpoint.as_ref().ok());
        let digests = &scope.cache.of_rosters.templates_digests;
        let shared = digests.get_or_make(&context, || {
            let without_node = Scope {
                node: None,
                ..scope.clone()
            };
            let mut hasher = Hasher::default();
            let roles = scope.spec.pools.get(node.pool).map(|pool| &pool.roles);
            hasher.update(
                json!([roles, scope.spec.endpoint.floating])
                    .to_string()
                    .as_bytes(),
            );
            for file in &self.templates {
                let variables = without_node
                    .variables(&file.file.path, &file.template, None)
                    .ok()?;
                hasher.update(
                    variables
                        .digest_without_node(file.digest.as_bytes())
                        .as_bytes(),
                );
            }
            Some(hasher.finish())
        })?;
        Some(variables::digest_of_node(
            shared,
            node,
            scope.external_address().ok()?,
        ))
    }

    /// `scope` must have the layers that this was made from.
    pub fn render(self: Arc<Self>, scope: &Scope) -> Result<FileSet, Reason> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let lists = &scope.cache.results.file_lists;
        let key = self.digest_of_inputs(scope);
        if let Some(Ok(rendered)) = key.and_then(|key| lists.get(key)) {
            return Ok(FileSet {
                layout: self,
                rendered,
            });
        }
        let rendered = self.templates.iter().map(|it| it.render(scope));
        let rendered = Arc::new(rendered.collect::<Result<Vec<_>, _>>()?);
        if let Some(key) = key {
            // The list keeps its files alive.
            let sizes = rendered.iter().filter(|it| it.is_of_node);
            let bytes = sizes
                .map(|it| it.brief().encoded_len() + it.content_bytes())
                .sum();
            lists.insert(key, Ok(rendered.clone()), bytes);
        }
        Ok(FileSet {
            layout: self,
            rendered,
        })
    }
}
