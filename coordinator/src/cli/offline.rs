//! The commands that need no coordinator.

use std::io::{ErrorKind, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use muster_core::Checked;
use muster_core::model::Packs;
use muster_core::spec::Source;
use muster_proto::address::DEFAULT_PORT;
use muster_proto::token::Claims;
use muster_proto::{CoordinatorAddress, Host, PoolName, PoolToken, Secret};
use serde_json::json;

use super::args::{Global, SpecArgs, StarterDistro, TokenScope, UserDataArgs};
use super::inputs::{FileReader, Purpose};
use super::{Usage, own_user_data};
use crate::secrets::Secrets;
use crate::{text_file, user_data};

pub const SPEC_FILE: &str = "cluster.yaml";

fn starter_spec(distro: StarterDistro) -> &'static str {
    match distro {
        StarterDistro::Kubeadm => include_str!("../../templates/kubeadm.yaml"),
        StarterDistro::Rke2 => include_str!("../../templates/rke2.yaml"),
        StarterDistro::K3s => include_str!("../../templates/k3s.yaml"),
        StarterDistro::None => include_str!("../../templates/none.yaml"),
    }
}

pub fn init(global: &Global, distro: StarterDistro) -> anyhow::Result<()> {
    let secrets = global.secrets.display();
    let wrote_secrets = create(
        &global.secrets,
        Secrets::generate()?.to_text()?.expose(),
        0o600,
    )?;
    let wrote_spec = create(Path::new(SPEC_FILE), starter_spec(distro), 0o644)?;
    ensure!(
        wrote_secrets || wrote_spec,
        "{SPEC_FILE} and {secrets} exist and are never overwritten; for another cluster, use another folder"
    );
    if !wrote_spec {
        tell!(
            "warning: these secrets are new; if the cluster in {SPEC_FILE} exists already, get its own secrets file instead"
        );
    }
    let verb = |wrote| if wrote { "Wrote" } else { "Kept " };
    let text = format!(
        "{} {SPEC_FILE}: describe your pools in it.\n{} {secrets}: whoever holds it owns the cluster. Keep a safe copy, and keep it out of git.",
        verb(wrote_spec),
        verb(wrote_secrets)
    );
    global.answer(
        &json!({"wrote_spec": wrote_spec, "wrote_secrets": wrote_secrets}),
        &text,
    )
}

/// Makes a whole file or none. False if there is one already.
pub fn create(path: &Path, content: &str, mode: u32) -> anyhow::Result<bool> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(content.as_bytes())?;
        file.as_file()
            .set_permissions(PermissionsExt::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map_err(|failed| failed.error)
    };
    match write() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        written => written
            .map(|_| true)
            .with_context(|| format!("cannot write {}", path.display())),
    }
}

/// Reads and checks a spec, and prints its warnings.
pub fn read_spec(global: &Global, source: &SpecArgs, purpose: Purpose) -> anyhow::Result<Checked> {
    let (checked, _) = read_spec_and_packs(global, source, purpose)?;
    Ok(checked)
}

/// The same, with the sources that are too large to be sent with the spec.
pub fn read_spec_and_packs(
    global: &Global,
    source: &SpecArgs,
    purpose: Purpose,
) -> anyhow::Result<(Checked, Packs)> {
    let (name, text) = if source.spec == Path::new("-") {
        (
            "standard input".to_owned(),
            text_file::read_from(std::io::stdin()),
        )
    } else {
        (
            source.spec.display().to_string(),
            text_file::read(&source.spec),
        )
    };
    let text = text.map_err(|error| match error.kind() {
        ErrorKind::InvalidData | ErrorKind::FileTooLarge => {
            Usage(format!("cannot read {name}: {error}"))
        }
        _ => Usage(format!(
            "cannot read {name}: {error}; name a spec, or make one with `muster init`"
        )),
    })?;
    let mut reader = FileReader::new(&source.spec, &global.secrets_path(), purpose);
    let checked = muster_core::check_with(&name, &text, &source.overrides, &mut reader)?;
    if !checked.warnings.is_empty() {
        tell!("{}", checked.warnings);
    }
    Ok((checked, reader.packs))
}

pub fn check(global: &Global, source: &SpecArgs) -> anyhow::Result<()> {
    let spec = read_spec(global, source, Purpose::Checking)?.spec;
    let pools: Vec<_> = spec
        .pools
        .iter()
        .map(|(name, pool)| format!("{} in {name}", pool.count))
        .collect();
    global.answer(
        &spec,
        &format!(
            "The spec of {} is valid. Nodes: {}.",
            spec.name,
            pools.join(", ")
        ),
    )
}

/// Keyed with the cluster's secrets where they are at hand, so that it does not help to guess the spec's.
pub fn digest(global: &Global, source: &SpecArgs) -> anyhow::Result<()> {
    let Checked { spec, inputs, .. } = read_spec(global, source, Purpose::Comparing)?;
    let key = match global.read_secrets() {
        Ok(secrets) if !inputs.secrets.is_empty() => secrets.token_key,
        _ => Secret::default(),
    };
    let key = ring::hmac::Key::new(
        ring::hmac::HMAC_SHA256,
        &[b"digest ", key.expose().as_bytes()].concat(),
    );
    let digest = hex::encode(ring::hmac::sign(
        &key,
        &serde_json::to_vec(&(spec, inputs))?,
    ));
    global.answer(&json!({"digest": digest}), &digest)
}

pub fn sign(secrets: &Secrets, pool: PoolName, scope: TokenScope) -> anyhow::Result<PoolToken> {
    if scope
        .expires
        .is_some_and(|expires| expires <= SystemTime::now())
    {
        return Err(Usage("--expires is in the past".into()).into());
    }
    let expires = scope
        .expires
        .map(|time| time.duration_since(SystemTime::UNIX_EPOCH))
        .transpose()?
        .map(|span| span.as_secs());
    let claims = Claims {
        pool,
        generation: scope.generation,
        expires,
        node: scope.node,
        ca: secrets.authority()?.fingerprint(),
    };
    Ok(PoolToken::sign(claims, &secrets.token_key))
}

/// A mistyped pool or a revoked generation would show only once its machines have booted. The spec
/// is not needed, though.
fn warn_if_refused(pool: &PoolName, scope: &TokenScope) {
    let text = text_file::read(SPEC_FILE).unwrap_or_default();
    let Ok(spec) = Source::read(SPEC_FILE, &text, &[]).and_then(|source| source.spec()) else {
        return;
    };
    match spec.pools.get(pool).map(|pool| pool.token_generation) {
        None => {
            let known: Vec<_> = spec.pools.keys().map(PoolName::as_str).collect();
            let hint = muster_core::spec::suggest(pool.as_str(), &known);
            tell!("warning: {SPEC_FILE} has no pool `{pool}`; {hint}");
        }
        Some(lowest) if scope.generation < lowest => tell!(
            "warning: by {SPEC_FILE}, pool `{pool}` refuses this token; add --generation {lowest}"
        ),
        Some(_) => {}
    }
}

pub fn token(global: &Global, pool: PoolName, scope: TokenScope) -> anyhow::Result<()> {
    warn_if_refused(&pool, &scope);
    let token = sign(&global.read_secrets()?, pool, scope)?.to_secret();
    global.answer(&json!({"token": token.expose()}), token.expose())
}

pub fn identity(global: &Global) -> anyhow::Result<()> {
    let pem = global.read_secrets()?.server_identity_pem();
    global.answer(&json!({"identity": pem.expose()}), pem.expose())
}

pub fn user_data(global: &Global, args: UserDataArgs) -> anyhow::Result<()> {
    let secrets = global.read_secrets()?;
    let coordinator = if !global.coordinator.is_empty() {
        global.coordinator.clone()
    } else if args.serve {
        vec![CoordinatorAddress {
            host: Host::Ip(Ipv4Addr::LOCALHOST.into()),
            port: DEFAULT_PORT,
        }]
    } else {
        let hint =
            "say where machines will find the coordinator, with --coordinator; or add --serve";
        return Err(Usage(hint.into()).into());
    };
    let name = match (args.name, &args.scope.node) {
        (Some(name), Some(only)) if name != *only => {
            return Err(Usage(format!("--node admits only {only}, but --name is {name}")).into());
        }
        (name, _) => name,
    };
    let mut token = None;
    if let Some(pool) = args.pool {
        warn_if_refused(&pool, &args.scope);
        token = Some(sign(&secrets, pool, args.scope)?);
    }
    if args.with.is_some() && args.format == user_data::Format::Shell {
        return Err(Usage(
            "--with is for cloud-config; put your own commands after the shell form".into(),
        )
        .into());
    }
    if args
        .download
        .as_ref()
        .is_some_and(|url| url.to_string().contains(['\'', '?']))
    {
        return Err(
            Usage("--download takes a folder's URL, without a query or a quote".into()).into(),
        );
    }
    let user_data = user_data::UserData {
        agent: token.map(|token| user_data::Agent {
            token,
            coordinator,
            name,
        }),
        identity: args.serve.then(|| secrets.server_identity_pem()),
        download: args.download.zip(args.download_sha256),
        own: args.with.as_deref().map(own_user_data::read).transpose()?,
    };
    let text = user_data.render(args.format)?;
    global.answer(&json!({"user_data": text.expose()}), text.expose())
}
