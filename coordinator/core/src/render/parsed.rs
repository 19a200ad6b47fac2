//! A user's template, parsed once, with what it may read.

use std::collections::BTreeSet;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};
use muster_proto::{Digest, PoolName};

use super::{filters, nesting};
use crate::spec::Spec;

/// Room for some hundred instructions for each node of a large fleet.
const FUEL: u64 = 5_000_000;
const NAME: &str = "<string>";

/// A line with only a tag leaves no trace, so that a template reads like its output.
pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut templates = Environment::new();
    filters::add_to(&mut templates);
    templates.set_fuel(Some(FUEL));
    templates.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .keep_trailing_newline(true)
        .build()?;
    templates.set_syntax(syntax);
    Ok(templates)
}

/// The dotted names that a template looks up; none if it does not parse.
pub(super) struct Names(BTreeSet<String>);

impl Names {
    pub fn of(template: &str) -> Self {
        let parsed = nesting::with_room_for(template, || {
            Ok(Environment::new()
                .template_from_str(template)?
                .undeclared_variables(true))
        });
        Self(parsed.unwrap_or_default().into_iter().collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    /// Whether `wanted` is looked up, or something that holds it, such as `pools["a-b"]` does.
    pub fn uses(&self, wanted: &str) -> bool {
        let within = |inner: &str, outer: &str| {
            inner
                .strip_prefix(outer)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        self.iter()
            .any(|name| within(name, wanted) || within(wanted, name))
    }

    pub fn pools<'a>(&self, spec: &'a Spec) -> Vec<&'a PoolName> {
        if !self.uses("pools") {
            return Vec::new();
        }
        let pools = spec.pools.keys();
        Vec::from_iter(pools.filter(|pool| self.uses(&format!("pools.{pool}"))))
    }
}

/// The keys of one variable that a template may read. It is given no others.
pub(super) enum Keys {
    Only(BTreeSet<String>),
    All,
}

impl Keys {
    /// Goes by the tokens and not by [`Names`], which misses a variable that only one branch sets.
    fn of(variable: &str, tokens: &[Token]) -> Self {
        let mut keys = BTreeSet::new();
        for (index, token) in tokens.iter().enumerate() {
            let is_attribute = index > 0 && matches!(tokens[index - 1], Token::Dot);
            match token {
                // This function prints every variable.
                Token::Ident("debug") if !is_attribute => return Self::All,
                Token::Ident(name) if *name == variable && !is_attribute => {}
                _ => continue,
            }
            match &tokens[index + 1..] {
                [Token::Dot, Token::Ident(key), ..]
                | [Token::BracketOpen, Token::Str(key), Token::BracketClose, ..] => {
                    keys.insert((*key).to_owned());
                }
                _ => return Self::All,
            }
        }
        Self::Only(keys)
    }

    /// `all` gives every key that the variable has.
    pub fn among<'a, I: IntoIterator<Item = &'a str>>(
        &'a self,
        all: impl FnOnce() -> I,
    ) -> Vec<&'a str> {
        match self {
            Self::Only(keys) => keys.iter().map(String::as_str).collect(),
            Self::All => Vec::from_iter(BTreeSet::from_iter(all())),
        }
    }
}

pub(super) struct Template {
    pub source: String,
    pub digest: Digest,
    compiled: Result<Environment<'static>, Error>,
    pub names: Names,
    /// The pools that must be whole before it is filled in.
    pub awaited_pools: Vec<PoolName>,
    /// A template that does not name the secrets could still print them with `debug()`.
    pub names_secrets: bool,
    pub vars: Keys,
    pub cluster: Keys,
    pub pools: Keys,
    pub node: Keys,
}

/// What came of running a template once.
pub(super) struct Run {
    pub text: Result<String, Error>,
    /// About the number of instructions that it took.
    pub fuel: u64,
}

impl Template {
    pub fn parse(spec: &Spec, source: &str) -> Self {
        let compiled = nesting::with_room_for(source, || {
            let mut templates = environment()?;
            templates.add_template_owned(NAME, source.to_owned())?;
            Ok(templates)
        });
        let tokens = tokenize(source, false, SyntaxConfig::default()).map_while(Result::ok);
        let tokens = Vec::from_iter(tokens.map(|(token, _)| token));
        let names = Names::of(source);
        Self {
            source: source.to_owned(),
            digest: Digest::of(source),
            compiled,
            awaited_pools: names.pools(spec).into_iter().cloned().collect(),
            names,
            names_secrets: source.contains("secrets"),
            vars: Keys::of("vars", &tokens),
            cluster: Keys::of("cluster", &tokens),
            pools: Keys::of("pools", &tokens),
            node: Keys::of("node", &tokens),
        }
    }

    /// Fails if the template does not parse.
    pub fn run(&self, variables: Value) -> Result<Run, &Error> {
        let templates = self.compiled.as_ref()?;
        let captured = templates
            .get_template(NAME)
            .and_then(|template| template.render_captured(variables));
        Ok(match captured {
            Ok(captured) => Run {
                fuel: captured.state().fuel_levels().map_or(0, |(used, _)| used),
                text: Ok(captured.into_output()),
            },
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Run {
                text: Err(error),
                fuel: FUEL,
            },
            // Nothing says how far it came.
            Err(error) => Run {
                text: Err(error),
                fuel: FUEL / 10,
            },
        })
    }
}
