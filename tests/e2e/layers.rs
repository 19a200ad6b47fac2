//! The rules for imports among the coordinator's top-level modules, checked on their source text.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use muster_tests::programs::repository;

/// For each module, the other modules that it uses.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// The modules that only a running coordinator may use. `serve` is the way to start one.
const SERVER_INTERNALS: [&str; 9] = [
    "archive",
    "artifacts",
    "control",
    "history",
    "lease",
    "metrics",
    "rpc",
    "server",
    "standby",
];
const CLIENTS: [&str; 3] = ["cli", "client", "web"];

fn rust_files(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in dir.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

fn first_identifier(text: &str) -> String {
    text.trim_start()
        .chars()
        .take_while(|c| c.is_alphanumeric() || *c == '_')
        .collect()
}

/// The first name of each path that begins with `root`. For `crate::{a::{b, c}, d}` these are
/// `a` and `d`.
fn names_after(root: &str, code: &str) -> Vec<String> {
    let mut names = Vec::new();
    for rest in code.split(root).skip(1) {
        if !rest.starts_with('{') {
            names.push(first_identifier(rest));
            continue;
        }
        let mut depth = 0;
        for (index, character) in rest.char_indices() {
            match character {
                '{' => depth += 1,
                '}' => depth -= 1,
                _ => {}
            }
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(character, '{' | ',') {
                names.push(first_identifier(&rest[index + 1..]));
            }
        }
    }
    names
}

fn read_imports() -> Imports {
    let source_dir = repository().join("coordinator/src");
    let mut imports = Imports::new();
    for file in rust_files(&source_dir) {
        let relative = file.strip_prefix(&source_dir).unwrap().with_extension("");
        let module_path: Vec<_> = relative
            .to_str()
            .unwrap()
            .split('/')
            .filter(|part| *part != "mod")
            .collect();
        let text = std::fs::read_to_string(&file).unwrap();
        let code_lines: Vec<_> = text
            .lines()
            .take_while(|line| *line != "mod tests {")
            .filter(|line| !line.trim_start().starts_with("//"))
            .collect();
        let code = code_lines.join("\n");
        let used = imports.entry(module_path[0].to_owned()).or_default();
        used.extend(names_after("crate::", &code));
        used.extend(names_after(&"super::".repeat(module_path.len()), &code));
        used.remove(module_path[0]);
    }
    imports
}

/// Follows every chain of imports that continues `chain`, and returns one that meets itself.
fn find_circle<'a>(imports: &'a Imports, chain: &[&'a str]) -> Option<String> {
    let (last, earlier) = chain.split_last()?;
    if let Some(start) = earlier.iter().position(|module| module == last) {
        return Some(chain[start..].join(" -> "));
    }
    imports
        .get(*last)?
        .iter()
        .find_map(|next| find_circle(imports, &[chain, &[next]].concat()))
}

#[test]
fn the_coordinators_modules_import_each_other_in_no_circle() {
    let mut imports = read_imports();
    for module in imports.keys() {
        assert_eq!(find_circle(&imports, &[module]), None);
    }

    // One import in the wrong direction is enough to be found.
    imports
        .get_mut("metrics")
        .unwrap()
        .insert("server".to_owned());
    assert_eq!(
        find_circle(&imports, &["metrics"]).unwrap(),
        "metrics -> server -> metrics"
    );
}

#[test]
fn the_command_line_and_the_page_are_only_clients_of_the_server() {
    let imports = read_imports();
    for client in CLIENTS {
        for internal in SERVER_INTERNALS {
            assert!(
                !imports[client].contains(internal),
                "{client} imports {internal}"
            );
            assert!(
                !imports[internal].contains(client),
                "{internal} imports {client}"
            );
        }
    }
}
