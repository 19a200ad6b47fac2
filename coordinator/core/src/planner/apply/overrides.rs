//! Notices when a new spec takes back a value that the applied one had from a `--set`.

use serde_json::Value;

use crate::planner::Planner;
use crate::spec::{Override, Spec};

impl Planner {
    /// One sentence for each such value. `set_keys` are the keys of the new spec's own `--set`s.
    /// The values are left out, since `config` may hold secrets.
    pub fn dropped_overrides(&self, new: &Spec, set_keys: &[String]) -> Vec<String> {
        let applied = self.applied();
        let as_json = |spec: &Spec| serde_json::to_value(spec).unwrap_or_default();
        let old_json = as_json(&applied.spec);
        let new_json = as_json(new);
        let number = applied.generation;

        let mut warnings = Vec::new();
        for key in &applied.provenance.set_keys {
            let path = Override::path_of(key);
            let is_set_again = set_keys
                .iter()
                .any(|new_key| path.starts_with(&Override::path_of(new_key)));
            if !is_set_again && value_at(&old_json, &path) != value_at(&new_json, &path) {
                warnings.push(format!(
                    "This drops the value that `--set {key}` gave to spec {number}. To keep it, \
                     write it into the spec; `muster spec show {number}` prints it."
                ));
            }
        }
        warnings
    }
}

/// A key that is absent counts as null.
fn value_at<'a>(spec: &'a Value, path: &[String]) -> &'a Value {
    path.iter().fold(spec, |value, key| &value[key])
}
