//! Keeps large sources out of the store. `apply` pushes them as it does release files, in packs.
//!
//! A pack is some files' bytes with nothing between them. Only a file that muster passes on as it
//! is can be pushed, since the planner never sees its bytes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use muster_proto::{Digest, encoding};

use super::{Inputs, Pushed, SourceFile};
use crate::spec::{Problem, Spec};

/// The largest files are pushed until the others have no more than this. It was the first release's
/// limit, so a spec which that release took has no packs.
const STORED_BYTES: usize = 2 << 20;
/// Bounds the files that cannot be pushed. They are in the store, and may all be in one plan.
const MAX_STORED_BYTES: usize = 8 << 20;
/// A file of this size is a pack by itself.
const OWN_PACK_BYTES: usize = 1 << 20;
/// Smaller files share this many packs, so that a change to one file leaves most packs as they are.
const SHARED_PACKS: u8 = 64;

/// The bytes of each pack, by its digest.
pub type Packs = BTreeMap<Digest, Vec<u8>>;

/// Where a pushed file's bytes are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PackedFile {
    pub pack: Digest,
    pub offset: u64,
    pub size: u64,
}

/// By the files' digests.
pub type PackIndex = HashMap<Digest, PackedFile>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum PackChoice {
    Own(Digest),
    Shared(u8),
}

/// The chart of RKE2's usual network plugin.
pub(crate) const CANAL: &str = "rke2-canal";

/// The planner looks for such a file, so it is never pushed.
pub(crate) fn is_canal_config(bytes: &[u8]) -> bool {
    // Decoding goes on to a file's end, which takes seconds for a large binary one.
    if str::from_utf8(bytes).is_err() && !encoding::has_byte_order_mark(bytes) {
        return false;
    }
    let text = encoding::decode(bytes);
    text.is_ok_and(|text| text.contains("HelmChartConfig") && text.contains(CANAL))
}

impl Inputs {
    pub(super) fn files(&self) -> impl Iterator<Item = &SourceFile> {
        self.sources.values().flat_map(|source| source.files())
    }

    fn stored_bytes(&self) -> usize {
        self.files().map(|file| file.bytes.len()).sum()
    }

    /// Takes the bytes out of the files that are to be pushed, and returns them.
    pub fn split_off_packs(&mut self, spec: &Spec) -> Packs {
        let mut stored = self.stored_bytes();
        let verbatim = spec.verbatim_sources();
        let mut candidates = Vec::new();
        for (written, source) in &mut self.sources {
            if stored > STORED_BYTES && verbatim.contains(written.as_str()) {
                let has_manifests = spec
                    .addons
                    .iter()
                    .any(|it| it.source.as_ref() == Some(written));
                // A manifest that is no text stays, so that the check finds it.
                let is_fit = |file: &&mut SourceFile| {
                    !has_manifests || encoding::decode(&file.bytes).is_ok()
                };
                candidates.extend(source.files_mut().into_iter().filter(is_fit));
            }
        }
        candidates.sort_by_key(|file| Reverse(file.bytes.len()));

        let mut groups: BTreeMap<PackChoice, BTreeMap<Digest, Vec<u8>>> = BTreeMap::new();
        for file in candidates {
            if stored <= STORED_BYTES || file.bytes.is_empty() {
                break;
            }
            if is_canal_config(&file.bytes) {
                continue;
            }
            let bytes = std::mem::take(&mut file.bytes);
            stored -= bytes.len();
            let sha256 = Digest::of(&bytes);
            let size = bytes.len() as u64;
            file.pushed = Some(Pushed { sha256, size });
            let choice = if bytes.len() >= OWN_PACK_BYTES {
                PackChoice::Own(sha256)
            } else {
                PackChoice::Shared(sha256.as_bytes()[0] % SHARED_PACKS)
            };
            groups.entry(choice).or_default().insert(sha256, bytes);
        }

        let mut packs = Packs::new();
        for files in groups.into_values() {
            let digests = files.keys().copied().collect();
            let bytes = Vec::from_iter(files.into_values()).concat();
            let digest = Digest::of(&bytes);
            self.packs.insert(digest, digests);
            packs.insert(digest, bytes);
        }
        packs
    }

    pub(crate) fn pack_index(&self) -> PackIndex {
        let pushed = self.files().filter_map(|file| file.pushed);
        let sizes: HashMap<_, _> = pushed.map(|it| (it.sha256, it.size)).collect();
        let mut index = PackIndex::new();
        for (&pack, digests) in &self.packs {
            let mut offset: u64 = 0;
            for digest in digests {
                let Some(&size) = sizes.get(digest) else {
                    break;
                };
                index.insert(*digest, PackedFile { pack, offset, size });
                offset = offset.saturating_add(size);
            }
        }
        index
    }

    /// Refuses sources that are too large to store, or that are pushed and must not be.
    pub(crate) fn check_packs(&self, spec: &Spec) -> Option<Problem> {
        let verbatim = spec.verbatim_sources();
        let index = self.pack_index();
        let refuse = |written: &str, message: String| {
            let (keys, _) = spec.sources().into_iter().find(|(_, it)| *it == written)?;
            let keys = Vec::from_iter(keys.iter().map(String::as_str));
            Some(Problem::error(&keys, message))
        };
        for (written, source) in &self.sources {
            let is_amiss = |pushed: Pushed| {
                !verbatim.contains(written.as_str()) || !index.contains_key(&pushed.sha256)
            };
            if source
                .files()
                .iter()
                .any(|it| it.pushed.is_some_and(is_amiss))
            {
                return refuse(written, "it was not sent with the spec".to_owned());
            }
        }
        if self.stored_bytes() <= MAX_STORED_BYTES {
            return None;
        }
        let (largest, _) = self.sources.iter().max_by_key(|(_, source)| {
            let sizes = source.files().into_iter().map(|file| file.bytes.len());
            sizes.sum::<usize>()
        })?;
        let message = format!(
            "templates, hooks and the other sources that muster reads may have {} MiB together, \
             and this is the largest of them; make it smaller, or place it as a file without `template`",
            MAX_STORED_BYTES >> 20
        );
        refuse(largest, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Content;
    use crate::spec::Source;

    const SPEC: &str = "version: 1\nname: test\nkubernetes: {distro: none}\npools: {a: {}}\n\
                        host: {files: {/srv: {source: tree}, /etc/t: {source: text, template: true}}}";

    fn file(bytes: Vec<u8>) -> SourceFile {
        SourceFile {
            bytes,
            executable: false,
            pushed: None,
        }
    }

    fn inputs(tree: &[Vec<u8>], template_bytes: usize) -> (Spec, Inputs) {
        let named = |(index, bytes): (usize, &Vec<u8>)| (index.to_string(), file(bytes.clone()));
        let tree = Content::Folder(tree.iter().enumerate().map(named).collect());
        let text = Content::File(file(vec![b'a'; template_bytes]));
        let inputs = Inputs {
            sources: [("tree".into(), tree), ("text".into(), text)].into(),
            ..Inputs::default()
        };
        (
            Source::read("spec", SPEC, &[]).unwrap().spec().unwrap(),
            inputs,
        )
    }

    fn tree() -> Vec<Vec<u8>> {
        let content = |number: usize| format!("{number:8}").repeat(1000).into_bytes();
        let mut tree = Vec::from_iter((0..1000).map(content));
        tree.extend([content(1), vec![1; 3 << 20], b"small".to_vec()]);
        tree
    }

    #[test]
    fn the_largest_files_are_pushed_and_each_is_found_in_its_pack() {
        let tree = tree();
        let (spec, mut inputs) = inputs(&tree, 1 << 20);
        let packs = inputs.split_off_packs(&spec);
        assert!(inputs.check_packs(&spec).is_none());
        assert!((STORED_BYTES - 8000..=STORED_BYTES).contains(&inputs.stored_bytes()));

        let stored: Inputs =
            serde_json::from_str(&serde_json::to_string(&inputs).unwrap()).unwrap();
        let index = stored.pack_index();
        let Content::Folder(files) = &stored.sources["tree"] else {
            panic!()
        };
        for (name, file) in files {
            let bytes = match file.pushed.map(|it| index[&it.sha256]) {
                Some(at) => &packs[&at.pack][at.offset as usize..][..at.size as usize],
                None => &file.bytes,
            };
            assert_eq!(bytes, tree[name.parse::<usize>().unwrap()]);
        }
        assert_eq!(files["1002"].bytes, b"small");
    }

    #[test]
    fn canals_config_is_known_in_utf8_and_utf16_but_not_amid_binary_data() {
        let text = "{kind: HelmChartConfig, metadata: {name: rke2-canal}}";
        let marked = format!("\u{feff}{text}");
        let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
        assert!(is_canal_config(text.as_bytes()));
        assert!(is_canal_config(&utf16));
        assert!(!is_canal_config(&[b"\x80", text.as_bytes()].concat()));
    }

    #[test]
    fn one_changed_file_changes_at_most_two_packs() {
        let mut tree = tree();
        let (spec, mut before) = inputs(&tree, 0);
        let before = before.split_off_packs(&spec);
        tree[100][0] = b'x';
        let after = inputs(&tree, 0).1.split_off_packs(&spec);
        let new = after.keys().filter(|it| !before.contains_key(it)).count();
        assert!((1..=2).contains(&new) && after.len() > 60);
    }

    #[test]
    fn settings_for_canal_are_never_pushed_however_large() {
        let mut config = b"kind: HelmChartConfig\nmetadata: {name: rke2-canal}\n#".to_vec();
        config.resize(3 << 20, b'a');
        let (spec, mut inputs) = inputs(&[config], 0);
        assert!(inputs.split_off_packs(&spec).is_empty());
    }

    #[test]
    fn a_template_is_never_pushed_and_is_refused_when_too_large() {
        let (spec, mut inputs) = inputs(&[], MAX_STORED_BYTES + 1);
        assert!(inputs.split_off_packs(&spec).is_empty());
        assert!(inputs.check_packs(&spec).is_some());
    }
}
