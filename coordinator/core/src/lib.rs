//! Everything that muster decides, with no I/O: time and randomness are passed in.
//!
//! Modules depend one way: `planner → distro → render → model → spec`.

pub mod distro;
pub mod model;
pub mod planner;
pub mod render;
pub mod spec;

use spec::{Override, Problem, Problems, Source, Spec};

/// A spec that nothing offline speaks against.
#[derive(Debug)]
pub struct Checked {
    pub spec: Spec,
    pub warnings: Problems,
}

/// Reads a spec as a person wrote it. `file` is used in messages only.
pub fn check(file: &str, text: &str, overrides: &[Override]) -> Result<Checked, Problems> {
    let source = Source::read(file, text, overrides)?;
    let spec = source.spec()?;
    let mut problems = spec::validate(&spec);
    problems.extend(distro::of(&spec).check(&spec));
    let refused = problems.iter().any(Problem::is_error);
    let problems = source.locate(problems);
    if refused { Err(problems) } else { Ok(Checked { spec, warnings: problems }) }
}
