//! Large fleets and large sources.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_core::model::{Content, Inputs, SourceFile};
use muster_core::spec::{SecretSource, Spec};
use muster_core::{Checked, Reader};
use muster_proto::v1::step::Action;
use muster_proto::v1::{Phase, Step};
use muster_proto::{Digest, Secret, capability};

use crate::faultless::{Fleet, Machine};

const BARE: &str = "version: 1\nname: test\nkubernetes: {distro: none}\npools: {all: {}}\n";

/// Reads sources from memory, and packs them as the command line does.
struct Sources(BTreeMap<&'static str, Content>);

impl Reader for Sources {
    fn source(&mut self, written: &str) -> Result<Content, String> {
        Ok(self.0[written].clone())
    }

    fn secret(&mut self, _: &str, _: &SecretSource) -> Result<Secret, String> {
        Err("these specs have none".to_owned())
    }

    fn pack(&mut self, spec: &Spec, inputs: &mut Inputs) {
        inputs.split_off_packs(spec);
    }
}

fn file(text: &str) -> SourceFile {
    SourceFile {
        bytes: text.into(),
        executable: false,
        pushed: None,
    }
}

fn checked<const N: usize>(spec: &str, sources: [(&'static str, Content); N]) -> Checked {
    muster_core::check_with("spec", spec, &[], &mut Sources(sources.into()))
        .unwrap_or_else(|problems| panic!("{problems}"))
}

fn bare_fleet(size: usize) -> Fleet {
    let mut fleet = Fleet::new(BARE);
    for number in 0..size {
        let address = format!("10.0.{}.{}", number / 200, number % 200 + 1);
        fleet.boot(&format!("n{number}"), Machine::debian("all", &address));
    }
    for _ in 0..10 {
        fleet.advance();
    }
    assert_eq!(fleet.count(Phase::Configured), size);
    fleet
}

fn released_machine() -> Machine {
    Machine {
        lacks: vec![capability::CHANGES, capability::REFERENCE],
        ..Machine::debian("all", "10.1.0.1")
    }
}

#[test]
fn one_decision_plans_a_part_of_a_large_fleet_and_the_rest_does_not_pass_for_done() {
    let mut fleet = bare_fleet(600);
    fleet.apply(&format!(
        "{BARE}host: {{files: {{/etc/a: {{content: a}}}}}}"
    ));
    assert_eq!(fleet.advance().assignments.len(), 250);
    assert!(fleet.planner.has_deferred_nodes());
    assert_eq!(fleet.count(Phase::Configured), 0);
    for _ in 0..10 {
        fleet.advance();
    }
    assert!(!fleet.planner.has_deferred_nodes());
    assert_eq!(fleet.count(Phase::Configured), 600);
    assert!(fleet.machines.values().all(|it| it.files["/etc/a"] == "a"));
}

#[test]
fn a_costly_template_ends_a_decision_early() {
    let mut fleet = bare_fleet(8);
    let template =
        "{% for a in range(500) %}{% for b in range(500) %}{% endfor %}{% endfor %}{{ node.name }}";
    fleet.apply(&format!(
        "{BARE}host: {{files: {{/etc/a: {{template: true, content: '{template}'}}}}}}"
    ));
    assert!((1..8).contains(&fleet.advance().assignments.len()));
}

#[test]
fn a_template_that_runs_out_of_instructions_ends_a_decision_at_once() {
    let mut fleet = bare_fleet(8);
    let endless = "{% for a in range(5000) %}{% for b in range(5000) %}{% endfor %}{% endfor %}";
    // The check passes, since it tries a node with this name.
    let template = format!("{{% if node.name != \"sample\" %}}{endless}{{% endif %}}");
    fleet.apply(&format!(
        "{BARE}host: {{files: {{/etc/a: {{template: true, content: '{template}'}}}}}}"
    ));
    for nodes_left in (0..8).rev() {
        fleet.advance();
        assert_eq!(fleet.planner.has_deferred_nodes(), nodes_left > 0);
    }
}

#[test]
fn nodes_share_one_copy_of_a_file_and_a_released_agent_gets_it_in_its_plan() {
    let mut fleet = bare_fleet(2);
    fleet.boot("old", released_machine());
    let (stored, pushed) = ("a".repeat(100_000), "b".repeat(3 << 20));
    let spec = format!("{BARE}host: {{files: {{/a: {{source: a}}, /b: {{source: b}}}}}}");
    let sources = [
        ("a", Content::File(file(&stored))),
        ("b", Content::File(file(&pushed))),
    ];
    fleet.apply_checked(checked(&spec, sources));
    let decision = fleet.advance();

    let [first, second] = Vec::from_iter(decision.files.values())[..] else {
        panic!("each new agent has shared files, and the released one none")
    };
    assert!(
        first
            .steps()
            .zip(second.steps())
            .all(|(a, b)| Arc::ptr_eq(a, b))
    );
    fleet.advance();
    let old = fleet.machine("old");
    assert!(old.files["/a"] == stored);
    assert!(old.acted_names().contains(&"command:chmod:/b"));
    assert_eq!(
        fetched(&old.assignment.plan.as_ref().unwrap().steps),
        [Digest::of(pushed)]
    );
}

fn fetched(steps: &[Step]) -> Vec<Digest> {
    let digests = steps.iter().filter_map(|step| match &step.action {
        Some(Action::Fetch(fetch)) if fetch.url.is_empty() => fetch.sha256.parse().ok(),
        _ => None,
    });
    digests.collect()
}

#[test]
fn a_plan_that_its_agent_cannot_receive_is_not_sent_and_says_so() {
    let mut fleet = bare_fleet(1);
    fleet.boot("old", released_machine());
    let entries = Vec::from_iter((0..9).map(|number| format!("/{number}: {{source: a}}")));
    let spec = format!("{BARE}host: {{files: {{{}}}}}", entries.join(", "));
    fleet.apply_checked(checked(
        &spec,
        [("a", Content::File(file(&"a".repeat(2_000_000))))],
    ));
    assert_eq!(
        Vec::from_iter(fleet.advance().assignments.keys().map(|it| it.as_str())),
        ["n0"]
    );
    fleet.expect("old", Phase::Failed, "its plan is too large, with 18 MiB");
}

#[test]
fn large_add_ons_are_fetched_and_files_of_values_go_before_the_specs_own() {
    let cluster = "version: 1\nname: test\nkubernetes: {distro: kubeadm, version: v1.34.3}\n\
                   pools: {all: {roles: [control-plane, etcd]}}\n";
    let mut fleet = Fleet::new(cluster);
    fleet.boot("head", Machine::debian("all", "10.0.0.1"));
    let (crds, template) = ("# a\n".repeat(1 << 20), "# b\n".repeat(1 << 20));
    let chart = [
        ("Chart.yaml".into(), file("name: c")),
        ("templates/a.yaml".into(), file(&template)),
    ];
    let addons = "addons: [{name: crds, source: crds.yaml}, \
                  {name: c, template: true, chart: {source: chart, values: {b: 2}, values-files: [values.yaml]}}]";
    let sources = [
        ("crds.yaml", Content::File(file(&crds))),
        ("chart", Content::Folder(chart.into())),
        ("values.yaml", Content::File(file("a: {{ cluster.name }}"))),
    ];
    fleet.apply_checked(checked(&format!("{cluster}{addons}"), sources));
    fleet.settle();

    let acted = &fleet.machine("head").acted;
    assert_eq!(fetched(acted), [Digest::of(crds), Digest::of(template)]);
    let content_of = |path: &str| {
        acted.iter().find_map(|step| match &step.action {
            Some(Action::File(file)) if file.path == path => Some(file.content.as_ref()?.expose()),
            _ => None,
        })
    };
    let helm = acted.iter().find(|step| step.name == "command:helm");
    let Some(Action::Command(helm)) = &helm.unwrap().action else {
        panic!()
    };
    let values = helm
        .argv
        .iter()
        .filter_map(|word| content_of(word.strip_prefix("--values=")?));
    assert_eq!(Vec::from_iter(values), ["a: test", "b: 2\n"]);
}

#[test]
fn a_nodes_own_files_are_laid_over_its_pools() {
    let spec = |own: &str| {
        format!(
            "{BARE}host: {{files: {{/b: {{content: wide}}, /c: {{template: true, content: '{{{{ 1 }}}}'}}, \
             /d: {{template: true, content: '{{{{ 2 }}}}'}}, /e/f: {{content: wide}}}}}}\n\
             nodes: {{n0: {{host: {{files: {{{own}}}}}}}}}"
        )
    };
    let mut fleet = bare_fleet(2);
    fleet.apply(&spec(
        "/a: {content: own}, /b: {template: true, content: '{{ node.name }}'}, /c: {content: own}",
    ));
    fleet.advance();
    fleet.advance();
    for (name, expected) in [("n0", "own n0 own 2 wide"), ("n1", "wide 1 2 wide")] {
        let contents = Vec::from_iter(fleet.machine(name).files.values().cloned());
        assert_eq!(contents.join(" "), expected);
    }
    let refusal = muster_core::check("spec", &spec("/e: {content: own}"), &[]).unwrap_err();
    assert!(refusal.to_string().contains("/e/f lies inside /e"));
}

#[test]
fn a_file_follows_each_thing_that_its_template_reads() {
    let spec = |value: u32| {
        format!(
            "{BARE}vars: {{x: {value}}}\nhost: {{files: {{/a: {{template: true, \
             content: '{{{{ vars.x }}}} {{{{ node.os_version }}}} {{{{ pools.all | length }}}}'}}}}}}"
        )
    };
    let content = |fleet: &mut Fleet| {
        for _ in 0..4 {
            fleet.advance();
        }
        fleet.machine("n0").files["/a"].clone()
    };
    let mut fleet = bare_fleet(1);
    fleet.apply(&spec(1));
    assert_eq!(content(&mut fleet), "1 12 1");
    fleet.apply(&spec(2));
    assert_eq!(content(&mut fleet), "2 12 1");
    fleet.machine("n0").os[1] = "13".to_owned();
    assert_eq!(content(&mut fleet), "2 13 1");
    fleet.boot("n1", Machine::debian("all", "10.1.0.1"));
    assert_eq!(content(&mut fleet), "2 13 2");
}

#[test]
fn a_large_manifest_that_is_no_text_is_refused() {
    let spec = "version: 1\nname: test\nkubernetes: {distro: kubeadm, version: v1.34.3}\n\
                pools: {all: {roles: [control-plane, etcd]}}\naddons: [{name: crds, source: crds.yaml}]";
    let mut manifest = file(&"# a\n".repeat(1 << 20));
    manifest.bytes.push(0xE9);
    let mut sources = Sources([("crds.yaml", Content::File(manifest))].into());
    let refusal = muster_core::check_with("spec", spec, &[], &mut sources).err();
    assert!(refusal.unwrap().to_string().contains("UTF-8"));
}

#[test]
fn a_node_cannot_fetch_a_file_that_its_own_covers() {
    let [covered, twice, own] = ["a", "b", "c"].map(|letter| letter.repeat(20_000));
    let mut fleet = bare_fleet(1);
    fleet.apply(&format!(
        "{BARE}host: {{files: {{/a: {{content: {covered}}}, /b: {{content: {twice}}}, /c: {{content: {twice}}}}}}}\n\
         nodes: {{n0: {{host: {{files: {{/a: {{content: {own}}}, /c: {{content: {own}}}}}}}}}}}"
    ));
    let decision = fleet.advance();
    let files = decision.files.values().next().unwrap();
    let can_fetch = |content| files.referenced(Digest::of(content)).is_some();
    assert_eq!([covered, twice, own].map(can_fetch), [false, true, true]);
}

#[test]
fn files_come_and_go_on_a_node_whose_entries_for_them_are_shared() {
    let mut fleet = bare_fleet(1);
    let mut removals_for = |paths: &[&str]| {
        let entries = Vec::from_iter(paths.iter().map(|it| format!("{it}: {{content: a}}")));
        fleet.apply(&format!(
            "{BARE}host: {{files: {{{}}}}}",
            entries.join(", ")
        ));
        let decision = fleet.advance();
        for _ in 0..3 {
            fleet.advance();
        }
        assert_eq!(Vec::from_iter(fleet.machine("n0").files.keys()), paths);
        let plans = decision.assignments.into_values().filter_map(|it| it.plan);
        let steps = plans.flat_map(|plan| plan.steps);
        steps
            .filter(|step| matches!(step.action, Some(Action::Remove(_))))
            .count()
    };
    assert_eq!(removals_for(&["/a", "/b"]), 0);
    assert_eq!(removals_for(&["/a", "/b", "/c"]), 0);
    assert_eq!(removals_for(&["/a", "/d"]), 2);
    assert_eq!(removals_for(&["/a", "/d"]), 0);
    assert_eq!(removals_for(&[]), 2);
    assert_eq!(removals_for(&["/b"]), 0);
}
