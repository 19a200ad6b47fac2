//! An add-on's manifests or a chart's values, filled in.

use muster_proto::v1::Text;
use muster_proto::{Digest, encoding};
use serde_json::json;

use super::settings;
use super::templates::Scope;
use crate::model::{Content, Inputs, Reason, SourceFile};
use crate::spec::Addon;

#[derive(Clone)]
pub struct Rendered {
    pub addon: Addon,
    /// One that is pushed is empty here.
    pub manifests: Vec<Text>,
    /// For a chart.
    pub values: Text,
    pub values_files: Vec<Text>,
    /// It is applied again when this changes.
    pub digest: Digest,
}

/// The files of an add-on's `source` that are applied, in name order.
pub(crate) fn manifest_files<'a>(addon: &Addon, inputs: &'a Inputs) -> Vec<&'a SourceFile> {
    let is_manifest = |name: &str| {
        !name.starts_with('.')
            && [".yaml", ".yml", ".json"]
                .iter()
                .any(|end| name.ends_with(end))
    };
    match addon
        .source
        .as_ref()
        .and_then(|source| inputs.sources.get(source))
    {
        None => Vec::new(),
        Some(Content::File(file)) => vec![file],
        Some(Content::Folder(files)) => files
            .iter()
            .filter(|(name, _)| is_manifest(name))
            .map(|(_, file)| file)
            .collect(),
    }
}

/// In name order. One that is pushed is empty.
pub fn manifests<'a>(addon: &'a Addon, inputs: &'a Inputs) -> Vec<&'a [u8]> {
    let files = manifest_files(addon, inputs).into_iter();
    let written = addon.manifest.iter().map(String::as_bytes);
    written.chain(files.map(|file| &file.bytes[..])).collect()
}

/// `scope` must be the cluster's, so that the result is the same whichever server applies it.
pub fn render(scope: &Scope, addon: &Addon) -> Result<Rendered, Reason> {
    let what = format!("the add-on {}", addon.name);
    let unfit = |fault: &str| Reason::Template {
        what: what.clone(),
        fault: fault.to_owned(),
    };
    let fill_in = |bytes| {
        let text = encoding::decode(bytes).map_err(|bad| unfit(&bad.to_string()))?;
        if addon.template {
            scope.render(&what, &text)
        } else {
            Ok(text.into_owned().into())
        }
    };
    let manifests: Vec<Text> = manifests(addon, scope.inputs)
        .into_iter()
        .map(fill_in)
        .collect::<Result<_, _>>()?;
    if manifests.is_empty() && addon.source.is_some() {
        return Err(unfit("its folder has no .yaml, .yml or .json file"));
    }
    let chart_files = addon
        .chart
        .as_ref()
        .and_then(|chart| scope.inputs.sources.get(chart.source.as_ref()?));
    if matches!(chart_files, Some(Content::Folder(files)) if !files.contains_key("Chart.yaml")) {
        return Err(unfit("its chart's folder has no Chart.yaml"));
    }
    let values = match &addon.chart {
        Some(chart) if addon.template => scope.render_values(&what, &chart.values)?,
        Some(chart) => settings::yaml(&json!(chart.values)).into(),
        None => Text::default(),
    };
    let mut values_files = Vec::new();
    for source in addon.chart.iter().flat_map(|chart| &chart.values_files) {
        let not_a_file = || unfit(&format!("{source} in its `values-files` is a folder"));
        values_files.push(fill_in(scope.inputs.file(source).ok_or_else(not_a_file)?)?);
    }
    let texts: Vec<_> = manifests
        .iter()
        .chain(&values_files)
        .map(Text::expose)
        .collect();
    let mut inputs = vec![
        json!(texts),
        json!(addon.ready),
        json!(addon.sha256),
        json!(addon.chart),
        json!(chart_files),
        json!(values.expose()),
    ];
    let files = manifest_files(addon, scope.inputs).into_iter();
    inputs.extend(files.filter_map(|file| Some(json!(file.pushed?))));
    let digest = Digest::of(json!(inputs).to_string());
    Ok(Rendered {
        addon: addon.clone(),
        manifests,
        values,
        values_files,
        digest,
    })
}
