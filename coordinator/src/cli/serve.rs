//! `muster serve`.

use std::path::PathBuf;

use anyhow::Context;
use muster_proto::{Secret, log};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use super::Usage;
use super::args::{Global, LogFormat, ServeArgs};
use crate::pki::ServerIdentity;
use crate::serve::{Coordinator, Credentials};
use crate::store::{DatabaseSettings, Password};
use crate::text_file;

pub async fn serve(global: &Global, args: ServeArgs) -> anyhow::Result<()> {
    let format = match args.log_format {
        LogFormat::Text => log::Format::Text,
        LogFormat::Json => log::Format::Json,
    };
    log::start(format).context("cannot start the log")?;
    let credentials = match &args.identity {
        Some(path) => {
            let read = || anyhow::Ok(ServerIdentity::parse(&Secret::new(text_file::read(path)?))?);
            Credentials::Identity(
                read().with_context(|| format!("cannot use the identity {}", path.display()))?,
            )
        }
        None => Credentials::Secrets(global.read_secrets()?),
    };
    // Each node holds a connection, and the usual soft limit is 1024.
    if let Err(error) = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
    {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let mut coordinator = match &args.database {
        Some(url) => {
            let settings = database(url, args.database_password_file)
                .map_err(|error| Usage(format!("cannot use the database's URL: {error:#}")))?;
            Coordinator::open_shared(args.listen, &args.state, credentials, settings)?
        }
        None => Coordinator::open(args.listen, &args.state, credentials)?,
    };
    if let Some(address) = args.metrics {
        tracing::info!(
            "metrics are at http://{}/metrics",
            coordinator.serve_metrics(address)?
        );
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tracing::info!("listening on {}", coordinator.address()?);
    sd_notify::notify(&[NotifyState::Ready])?;
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    coordinator.run_until(stop).await
}

fn database(url: &str, password_file: Option<PathBuf>) -> anyhow::Result<DatabaseSettings> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let mut settings = DatabaseSettings::parse(url)?;
    anyhow::ensure!(
        !settings.url_has_password() || variable("MUSTER_DATABASE").is_some_and(|set| set == url),
        "any user of this machine can read a password on a command line; give it with --database-password-file or MUSTER_DATABASE_PASSWORD"
    );
    let mut given = variable("MUSTER_DATABASE_PASSWORD").map(Secret::new);
    if given.is_none() && !settings.url_has_password() {
        given = variable("PGPASSWORD").map(Secret::new);
    }
    settings.password = password_file
        .map(Password::File)
        .or(given.map(Password::Text));
    // A file that cannot be read should fail now, and not at the first connection.
    settings.read()?;
    Ok(settings)
}
