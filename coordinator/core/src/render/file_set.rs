//! The steps for one node's `host.files`. All nodes that have a step share one copy of it.

use std::sync::Arc;

use muster_proto::Digest;
use muster_proto::changes::ItemId;
use muster_proto::digest::Hasher;
use muster_proto::v1::step::Action;
use muster_proto::v1::{ContentReference, FileStep, KeepStep, Step, Text};
use prost::Message;
use prost::bytes::Bytes;

use super::layout::{Entry, Layout, StepNames};
use super::step::{self, StepExt};
use crate::model::Pushed;

/// The name of the step that stands for a [`FileSet`] in a plan.
const MARKER: &str = "host-files";
/// Content up to this size stays in its step, where it takes little more room than a reference.
const TINY_BYTES: usize = 256;
const CHMOD_SECONDS: u32 = 60;

pub struct SharedStep {
    id: ItemId,
    /// It has its fingerprint, and a reference in place of its content where that saves room.
    step: Step,
    /// What that reference names, unless the file is pushed.
    content: Option<(Digest, Bytes)>,
    /// Its content may differ from node to node.
    pub(crate) is_of_node: bool,
}

/// A node gets a file byte for byte, so this only picks the field that can carry it.
pub(super) fn set_content(file: &mut FileStep, bytes: &[u8]) {
    match str::from_utf8(bytes) {
        Ok(text) => file.content = Some(text.to_owned().into()),
        Err(_) => {
            file.content = Some(Text::default());
            file.binary = bytes.to_vec();
        }
    }
}

impl SharedStep {
    pub(super) fn new(step: Step, is_of_node: bool) -> Self {
        let mut steps = [step];
        step::fingerprint(&mut steps);
        let [mut step] = steps;
        let content = match &mut step.action {
            Some(Action::File(file)) => take_content(file),
            _ => None,
        };
        Self {
            id: ItemId::of(&step),
            step,
            content,
            is_of_node,
        }
    }

    pub fn id(&self) -> ItemId {
        self.id
    }

    /// The step with a reference in place of its content, unless that is tiny or has a secret.
    pub fn brief(&self) -> &Step {
        &self.step
    }

    /// How much larger [`Self::whole`] is than [`Self::brief`].
    pub fn content_bytes(&self) -> usize {
        self.content.as_ref().map_or(0, |(_, bytes)| bytes.len())
    }

    /// The step with its content in it, unless the file is pushed.
    pub fn whole(&self) -> Step {
        let mut step = self.step.clone();
        if let (Some(Action::File(file)), Some((_, bytes))) = (&mut step.action, &self.content) {
            file.reference = None;
            set_content(file, bytes);
        }
        step
    }

    /// The same for an agent that knows no references. It fetches a pushed file as it does a
    /// release file, and can give that no owner.
    pub(crate) fn whole_or_fetched(&self) -> Vec<Step> {
        let step = self.whole();
        let Some(Action::File(file)) = &step.action else {
            return vec![step];
        };
        let Some(reference) = file.reference.as_ref().filter(|_| file.owner.is_empty()) else {
            return vec![step];
        };
        let fetch =
            step::fetch_from_coordinator(&file.path, file.mode, &file.path, &reference.sha256);
        // A fetch leaves a file alone that has the right content, whatever its mode.
        let mode = format!("{:04o}", file.mode);
        let name = format!("chmod:{}", file.path);
        let chmod = step::command(&name, &["chmod", &mode, &file.path], CHMOD_SECONDS);
        let fetch = Step {
            action: fetch.action,
            ..step
        };
        vec![fetch, chmod.on_change_of(&[]).judged_by(&mode)]
    }

    pub(crate) fn file(&self) -> Option<&FileStep> {
        match &self.step.action {
            Some(Action::File(file)) => Some(file),
            _ => None,
        }
    }

    /// The digest that its reference names.
    pub(super) fn referenced(&self) -> Option<Digest> {
        match &self.content {
            Some((digest, _)) => Some(*digest),
            None => self.file()?.reference.as_ref()?.sha256.parse().ok(),
        }
    }

    /// Whether both write the same file, though only one of them may be pushed.
    pub(crate) fn writes_the_same_as(&self, other: &Self) -> bool {
        self.id == other.id || self.step.action == other.step.action
    }
}

pub(super) fn reference_to(Pushed { sha256, size }: Pushed) -> ContentReference {
    ContentReference {
        sha256: sha256.to_string(),
        size,
    }
}

/// Puts a reference in place of the content. A secret stays in its step, so that the agent can mask it.
fn take_content(file: &mut FileStep) -> Option<(Digest, Bytes)> {
    let text = file.content.as_ref()?;
    let has_secret = text.secrets().next().is_some() || !text.derived.is_empty();
    if has_secret || text.encoded_len() + file.binary.len() <= TINY_BYTES {
        return None;
    }
    let bytes = if file.binary.is_empty() {
        text.expose().into_bytes()
    } else {
        std::mem::take(&mut file.binary)
    };
    let sha256 = Digest::of(&bytes);
    let size = bytes.len() as u64;
    file.content = None;
    file.reference = Some(reference_to(Pushed { sha256, size }));
    Some((sha256, bytes.into()))
}

/// What some steps come to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub steps: usize,
    /// Their size on the wire with references, and what their contents would add to that.
    pub brief_bytes: usize,
    pub content_bytes: usize,
    pub has_pushed_file: bool,
}

impl Totals {
    /// A step's tag and length in a plan.
    const FRAMING_BYTES: usize = 5;

    pub fn with(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            brief_bytes: self.brief_bytes + other.brief_bytes,
            content_bytes: self.content_bytes + other.content_bytes,
            has_pushed_file: self.has_pushed_file || other.has_pushed_file,
        }
    }

    pub fn add(&mut self, step: &SharedStep) {
        self.steps += 1;
        self.brief_bytes += step.step.encoded_len() + Self::FRAMING_BYTES;
        self.content_bytes += step.content_bytes();
        let has_reference = step.file().is_some_and(|file| file.reference.is_some());
        self.has_pushed_file |= has_reference && step.content.is_none();
    }
}

/// Where the content is that a reference names.
pub enum Referenced {
    InMemory(Bytes),
    Pushed,
}

/// Making or cloning one costs in proportion to its templates, however many other files it has.
#[derive(Clone)]
pub struct FileSet {
    pub(super) layout: Arc<Layout>,
    /// One for each of the layout's templates, in their order.
    pub(super) rendered: Arc<Vec<Arc<SharedStep>>>,
}

impl FileSet {
    /// The folders come first, and then the files in the order of their paths.
    pub fn steps(&self) -> impl Iterator<Item = &Arc<SharedStep>> {
        let mut rendered = self.rendered.iter();
        let files = self.layout.files().filter_map(move |entry| match entry {
            Entry::Fixed(step) => Some(step),
            Entry::Template(_) => rendered.next(),
        });
        self.layout.folders().iter().chain(files)
    }

    /// `None` unless one of the steps refers to this content.
    pub fn referenced(&self, digest: Digest) -> Option<Referenced> {
        let mut rendered = self.rendered.iter();
        let step = match self.layout.step_with_content(digest) {
            Some(step) => step,
            None => rendered.find(|step| step.referenced() == Some(digest))?,
        };
        Some(match &step.content {
            Some((_, bytes)) => Referenced::InMemory(bytes.clone()),
            None => Referenced::Pushed,
        })
    }

    /// Whether this is the step that a set's steps take the place of.
    pub fn is_marker(step: &Step) -> bool {
        step.name == MARKER
    }

    /// Its fingerprint stands for all the steps. An empty set needs no marker.
    pub(crate) fn marker(&self) -> Option<Step> {
        self.steps().next()?;
        let mut hasher = Hasher::default();
        hasher.update(self.layout.digest.as_bytes());
        for step in self.rendered.iter() {
            hasher.update(step.id.as_bytes());
        }
        Some(Step {
            fingerprint: hasher.finish().to_string(),
            ..step::named(MARKER.to_owned(), Action::Keep(KeepStep {}))
        })
    }

    pub(crate) fn totals(&self) -> Totals {
        let mut totals = self.layout.totals;
        for step in self.rendered.iter() {
            totals.add(step);
        }
        totals
    }

    /// The names of the files' steps, apart from those that only one node has.
    pub(crate) fn shared_names(&self) -> &Arc<StepNames> {
        &self.layout.shared_names
    }

    /// Whether one of the steps has this name, and writes a file.
    pub(crate) fn has_file_step(&self, name: &str) -> bool {
        super::files::path_in(name).is_some_and(|path| self.layout.has(path))
    }
}
