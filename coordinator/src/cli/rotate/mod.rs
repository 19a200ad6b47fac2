//! `muster rotate`: replaces muster's own keys in stages.
//!
//! New keys are in the secrets file before the coordinator hears of them. Every later stage goes to
//! the coordinator first, and the next command brings a file that has missed one up to date.

mod file;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use clap::{Args, Subcommand};
use console::Term;
use muster_proto::v1::{GetRotationRequest, LaggingNode, RotateRequest, Rotation};

use super::apply::retry_until;
use super::args::Global;
use super::progress::Progress;
use super::screen::Screen;
use super::screen::rotation::{self as screen, Kept};
use super::{Usage, confirm};
use crate::client::{Client, ClientError, Holder};
use crate::secrets::{Secrets, Stage, Subject};
use file::SecretsFile;

/// Long enough for a coordinator to restart, or for a standby to take over.
const CALL_LIMIT: Duration = Duration::from_secs(60);
/// How long connected nodes get to follow a stage. One that takes longer is only named.
const FOLLOWING_LIMIT: Duration = Duration::from_secs(30);
const POLL_PAUSE: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub enum RotateCommand {
    /// Begin or resume replacing muster's CA, and with it the two keys below
    Ca(BeginArgs),
    /// Begin or resume replacing the coordinator's TLS key
    Coordinator(BeginArgs),
    /// Begin or resume replacing the key that signs pool tokens
    Tokens(BeginArgs),
    /// Show the stage, the nodes that have not followed, and what must be made again
    Status,
    /// Drop the old keys, which is the last stage and cannot be undone
    Finish(EndArgs),
    /// Go back to the old keys, and drop the new ones
    Undo(EndArgs),
}

#[derive(Args)]
pub struct BeginArgs {
    /// The stage to stop at
    #[arg(long, value_enum, value_name = "STAGE", default_value_t = Stage::UseNew)]
    until: Stage,
}

#[derive(Args)]
pub struct EndArgs {
    /// Go on even though the nodes that are named would be locked out
    #[arg(long)]
    lock_out: bool,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

pub async fn rotate(global: &Global, command: RotateCommand) -> anyhow::Result<()> {
    match command {
        RotateCommand::Ca(args) => begin(global, Subject::Ca, args.until).await,
        RotateCommand::Coordinator(args) => begin(global, Subject::Coordinator, args.until).await,
        RotateCommand::Tokens(args) => begin(global, Subject::Tokens, args.until).await,
        RotateCommand::Status => show(global, &fetch(&global.viewer()?).await?),
        RotateCommand::Finish(args) => end(global, Kept::New, &args).await,
        RotateCommand::Undo(args) => end(global, Kept::Old, &args).await,
    }
}

fn show(global: &Global, rotation: &Rotation) -> anyhow::Result<()> {
    let text = screen::render(Screen::of(&Term::stdout()), rotation);
    global.answer(rotation, &text)
}

async fn fetch(client: &Client) -> Result<Rotation, ClientError> {
    let mut coordinator = client.connect_with_notice().await?;
    let answer = coordinator.get_rotation(GetRotationRequest {}).await;
    let answer = answer.map_err(|status| ClientError::of_new_call(status, "rotate"))?;
    Ok(answer.into_inner())
}

async fn begin(global: &Global, subject: Subject, until: Stage) -> anyhow::Result<()> {
    let mut session = Session::open(global)?;
    let was_under_way = session.file.secrets.rotation().is_some();
    let rotation = session.catch_up().await?;
    match session.file.secrets.rotation() {
        Some((other, _)) if other != subject => bail!(
            "`rotate {}` is under way; run `muster rotate finish` or `muster rotate undo` first",
            other.name()
        ),
        Some(_) => {}
        None if was_under_way => bail!(
            "the earlier rotation has ended, and the secrets file is now up to date; run the command again to begin another"
        ),
        None => {
            session.check_file_is_current(&rotation)?;
            let copy = session.file.keep_copy()?;
            session.store(session.file.secrets.begin_rotation(subject)?)?;
            tell!(
                "The old secrets file is kept as {}. Guard it like the new one, and keep it out of git.",
                copy.display()
            );
        }
    }
    session.send(session.file.secrets.clone(), &[]).await?;
    let mut rotation = session.wait_for_nodes().await?;
    if until == Stage::UseNew {
        rotation = session.go_to(Stage::UseNew).await?;
    }
    show(global, &rotation)
}

async fn end(global: &Global, kept: Kept, args: &EndArgs) -> anyhow::Result<()> {
    let mut session = Session::open(global)?;
    let before = session.file.secrets.clone();
    let rotation = session.catch_up().await?;
    let last_stage = match kept {
        Kept::Old => Stage::TrustBoth,
        Kept::New => Stage::UseNew,
    };
    let Some((subject, stage)) = session.file.secrets.rotation() else {
        session.check_file_is_current(&rotation)?;
        ensure!(before.rotation().is_some(), "no rotation is under way");
        ensure!(
            session.file.secrets == before.at_stage(last_stage).end_rotation()?,
            "the rotation has already ended the other way; the secrets file is now up to date"
        );
        return show(global, &rotation);
    };
    ensure!(
        kept == Kept::Old || stage == Stage::UseNew,
        "nothing uses the new keys yet; run `muster rotate {}` first",
        subject.name()
    );

    // A coordinator that was given an earlier copy of the file does not know the rotation yet.
    session.send(session.file.secrets.clone(), &[]).await?;
    let rotation = session.wait_for_nodes().await?;
    let locked_out = screen::locked_out(&rotation, kept);
    let consequences = screen::render_consequences(Screen::of(&Term::stderr()), &rotation, kept);
    tell!("{}", consequences.trim_end());
    ensure!(
        locked_out.is_empty() || args.lock_out,
        "nothing was changed, since nodes would be locked out; let them follow, remove them, or add --lock-out"
    );
    if !args.yes {
        let what = format!("this drops the {} keys for good", kept.dropped());
        confirm(&what, "Go ahead?")?;
    }
    if stage != last_stage {
        session.go_to(last_stage).await?;
    }
    let ended = session.file.secrets.end_rotation()?;
    session.send(ended, &locked_out).await?;
    let rotation = session.wait_for_return(&rotation, &locked_out).await?;
    tell!(
        "The {} keys are dropped. Replace every copy of the secrets file with this one.",
        kept.dropped()
    );
    show(global, &rotation)
}

/// One run of a command that changes the secrets file.
struct Session {
    file: SecretsFile,
    /// It goes by what the file has.
    client: Client,
}

impl Session {
    fn open(global: &Global) -> anyhow::Result<Self> {
        Ok(Self {
            file: SecretsFile::open(global)?,
            client: global.client()?,
        })
    }

    fn store(&mut self, secrets: Secrets) -> anyhow::Result<()> {
        self.file.replace(secrets.clone())?;
        self.client.holder = Holder::Owner(secrets.into());
        Ok(())
    }

    /// Takes the file to the coordinator's stage, after a command that was interrupted or that used
    /// another copy.
    async fn catch_up(&mut self) -> anyhow::Result<Rotation> {
        let rotation = fetch(&self.client).await?;
        let stages = [Stage::TrustBoth, Stage::UseNew].map(|it| self.file.secrets.at_stage(it));
        for stage in stages {
            for secrets in [stage.end_rotation()?, stage] {
                if secrets.digest()?.to_string() == rotation.secrets_sha256 {
                    self.store(secrets)?;
                }
            }
        }
        Ok(rotation)
    }

    fn check_file_is_current(&self, rotation: &Rotation) -> anyhow::Result<()> {
        if self.file.secrets.digest()?.to_string() != rotation.secrets_sha256 {
            bail!(Usage(
                "this secrets file is not the coordinator's present one; use the copy that `muster rotate` last wrote".into()
            ));
        }
        Ok(())
    }

    async fn go_to(&mut self, stage: Stage) -> anyhow::Result<Rotation> {
        self.send(self.file.secrets.at_stage(stage), &[]).await
    }

    /// Gives the coordinator the next file, and then stores it.
    async fn send(&mut self, next: Secrets, lock_out: &[String]) -> anyhow::Result<Rotation> {
        let request = RotateRequest {
            secrets: Some(next.to_text()?),
            lock_out: lock_out.to_vec(),
        };
        let call = async || {
            let mut coordinator = self.client.connect().await?;
            Ok(coordinator.rotate(request.clone()).await?.into_inner())
        };
        let rotation = retry_until(CALL_LIMIT, &mut Progress::new(), call).await?;
        self.store(next)?;
        Ok(rotation)
    }

    /// Waits until no connected node is about to follow.
    async fn wait_for_nodes(&self) -> anyhow::Result<Rotation> {
        self.wait_while(|node| node.cause == "not-yet").await
    }

    /// When a CA is dropped, each connection that rests on it is closed. This also waits for the
    /// nodes that were there `before` to connect again.
    async fn wait_for_return(
        &self,
        before: &Rotation,
        locked_out: &[String],
    ) -> anyhow::Result<Rotation> {
        let was_offline = before.lagging.iter().filter(|it| it.cause == "offline");
        let absent: BTreeSet<_> = was_offline.map(|it| &it.name).chain(locked_out).collect();
        self.wait_while(|node| {
            node.cause == "not-yet" || (node.cause == "offline" && !absent.contains(&node.name))
        })
        .await
    }

    async fn wait_while(
        &self,
        is_awaited: impl Fn(&LaggingNode) -> bool,
    ) -> anyhow::Result<Rotation> {
        let began = Instant::now();
        let mut progress = Progress::new();
        loop {
            let call = async || fetch(&self.client).await;
            let rotation = retry_until(CALL_LIMIT, &mut progress, call).await?;
            let awaited = rotation.lagging.iter().filter(|it| is_awaited(it)).count();
            if awaited == 0 || began.elapsed() >= FOLLOWING_LIMIT {
                progress.clear();
                return Ok(rotation);
            }
            progress.say(format!("nodes that are still to follow: {awaited}"));
            tokio::time::sleep(POLL_PAUSE).await;
        }
    }
}
