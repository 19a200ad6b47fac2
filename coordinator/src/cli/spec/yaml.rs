//! Writes a stored spec as YAML that a person can read, and that means the same when it is applied.

use muster_core::render::settings;
use muster_core::spec::{Source, Spec};
use serde_json::{Value, json};

/// These come first, as in the starter spec. The others follow in the order of the alphabet.
const FIRST_KEYS: [&str; 6] = [
    "version",
    "name",
    "kubernetes",
    "endpoint",
    "network",
    "pools",
];
/// Under these keys are the user's own settings, in which an empty value may mean something.
const FREE_FORM_KEYS: [&str; 4] = ["config", "registries", "values", "vars"];

pub fn of(spec: &Value) -> String {
    let exact = settings::yaml(spec);
    match tidy(spec) {
        Some(text) if read(&text).is_some_and(|it| Some(it) == read(&exact)) => text,
        _ => exact,
    }
}

fn read(text: &str) -> Option<Spec> {
    Source::read("spec", text, &[]).ok()?.spec().ok()
}

/// Has no empty keys, and only the quotes that are needed.
fn tidy(spec: &Value) -> Option<String> {
    let mut spec = spec.clone();
    drop_empty_keys(&mut spec);
    let mut sections = Vec::from_iter(spec.as_object()?);
    sections.sort_by_key(|(key, _)| {
        let place = FIRST_KEYS.iter().position(|first| first == key);
        place.unwrap_or(FIRST_KEYS.len())
    });
    sections
        .into_iter()
        .map(|(key, value)| serde_saphyr::to_string(&json!({key: value})).ok())
        .collect()
}

fn drop_empty_keys(value: &mut Value) {
    match value {
        Value::Object(map) => map.retain(|key, inner| {
            if !FREE_FORM_KEYS.contains(&key.as_str()) {
                drop_empty_keys(inner);
            }
            !inner.is_null() && *inner != json!([]) && *inner != json!({})
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_empty_keys),
        _ => {}
    }
}
