//! How far a rotation of keys has come, and what ending it would do.

use clap::ValueEnum;
use muster_proto::v1::{LaggingNode, Phase, Rotation, RotationSummary, TeammateCredentials};

use super::{Screen, bold, coloured, plain};
use crate::secrets::{Stage, Subject};

const WAY_BACK: &str = "A node that is locked out keeps running. To let it back in, put the output of `muster token POOL` into its /etc/muster/token, or run new user-data on it. It keeps its name.";

/// The keys that are left when a rotation ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Kept {
    Old,
    New,
}

impl Kept {
    pub fn dropped(self) -> &'static str {
        match self {
            Self::Old => "new",
            Self::New => "old",
        }
    }

    fn suits_node(self, node: &LaggingNode) -> bool {
        match self {
            Self::Old => node.accepts_old,
            Self::New => node.accepts_new,
        }
    }

    fn suits_teammate(self, teammate: &TeammateCredentials) -> bool {
        match self {
            Self::Old => teammate.has_old,
            Self::New => teammate.has_new,
        }
    }
}

/// Both are `None` for a name of a later release, and for none.
fn parse(subject: &str, stage: &str) -> (Option<Subject>, Option<Stage>) {
    let subject = Subject::from_str(subject, false).ok();
    (subject, Stage::from_str(stage, false).ok())
}

fn subject_of(rotation: &Rotation) -> Option<Subject> {
    parse(&rotation.subject, &rotation.stage).0
}

fn headline(subject: &str, stage: &str) -> String {
    let (known_subject, known_stage) = parse(subject, stage);
    let what = match known_subject {
        Some(Subject::Ca) => "muster's CA",
        Some(Subject::Coordinator) => "the coordinator's key",
        Some(Subject::Tokens) => "the token key",
        None => subject,
    };
    let how_far = match known_stage {
        Some(Stage::TrustBoth) => "stage 1 of 3, both the old and the new keys are trusted",
        Some(Stage::UseNew) => "stage 2 of 3, the new keys are in use and the old ones still work",
        None => stage,
    };
    format!("Rotating {what}: {how_far}.")
}

/// The line for `muster status`.
pub(super) fn show(screen: &mut Screen, summary: &RotationSummary) {
    let mut line = headline(&summary.subject, &summary.stage);
    if summary.lagging > 0 {
        line += &format!(" Nodes that have not followed: {}.", summary.lagging);
    }
    line += " See `muster rotate status`.";
    screen.paragraph(0, coloured(line, Phase::Waiting));
}

/// Only the loss of a CA locks a node out.
pub fn locked_out(rotation: &Rotation, kept: Kept) -> Vec<String> {
    if subject_of(rotation) != Some(Subject::Ca) {
        return Vec::new();
    }
    let nodes = rotation.lagging.iter().filter(|it| !kept.suits_node(it));
    nodes.map(|node| node.name.clone()).collect()
}

pub fn render(mut screen: Screen, rotation: &Rotation) -> String {
    let (subject, stage) = parse(&rotation.subject, &rotation.stage);
    if rotation.subject.is_empty() {
        screen.paragraph(0, bold("No rotation is under way."));
    } else {
        screen.paragraph(0, bold(headline(&rotation.subject, &rotation.stage)));
    }
    show_nodes(&mut screen, rotation);
    match subject.zip(stage) {
        Some((subject, Stage::TrustBoth)) => {
            screen.gap();
            let command = format!("muster rotate {}", subject.name());
            let text = format!("`{command}` goes on, and `muster rotate undo` goes back.");
            screen.paragraph(0, plain(text));
        }
        Some((subject, Stage::UseNew)) => show_what_to_make_again(&mut screen, rotation, subject),
        None => {
            screen.gap();
            show_teammates_to_add(&mut screen, rotation, 0);
        }
    }
    screen.finish()
}

fn show_nodes(screen: &mut Screen, rotation: &Rotation) {
    if rotation.lagging.is_empty() {
        if matches!(
            subject_of(rotation),
            Some(Subject::Ca | Subject::Coordinator)
        ) {
            screen.paragraph(0, plain("Every node has followed."));
        }
        return;
    }
    screen.gap();
    screen.paragraph(0, plain("These nodes have not followed:"));
    for node in &rotation.lagging {
        let line = format!("{} {}", node.name, why(rotation, node));
        screen.paragraph(2, coloured(line, Phase::Waiting));
    }
    if rotation.subject.is_empty() && rotation.lagging.iter().any(|node| !node.accepts_new) {
        screen.paragraph(0, plain(WAY_BACK));
    }
}

fn why(rotation: &Rotation, node: &LaggingNode) -> String {
    let has_ended = rotation.subject.is_empty();
    match node.cause.as_str() {
        "offline" if has_ended && !node.accepts_new => "is locked out",
        "offline" => "is offline",
        "too-old" => {
            "has an agent that is too old, and trusts only the CA in its token; run `muster agent upgrade`"
        }
        "upgrading" => "is having its agent upgraded",
        "not-yet" => "has not stored the new trust yet; if that lasts, check that its disk has room",
        other => other,
    }
    .to_owned()
}

fn show_what_to_make_again(screen: &mut Screen, rotation: &Rotation, subject: Subject) {
    screen.gap();
    screen.paragraph(0, plain("Make these again, from the new secrets file:"));
    screen.paragraph(2, plain("every copy of the secrets file"));
    if subject != Subject::Coordinator {
        let pools = Vec::from_iter(rotation.pools.iter().map(|pool| pool.name.as_str())).join(", ");
        let line = format!("the user-data and tokens for new machines of each pool: {pools}");
        screen.paragraph(2, plain(line));
    }
    if subject != Subject::Tokens {
        let line =
            "user-data with --serve, and the output of `muster identity`, for a new coordinator";
        screen.paragraph(2, plain(line));
    }
    show_teammates_to_add(screen, rotation, 2);
    screen.gap();
    let warning = "Machines that run need no new user-data. Some clouds replace a machine whose user-data changes, so read Terraform's plan.";
    screen.paragraph(0, plain(warning));
    let next = "Then `muster rotate finish` drops the old keys. Until then, `muster rotate undo` goes back.";
    screen.paragraph(0, plain(next));
}

fn show_teammates_to_add(screen: &mut Screen, rotation: &Rotation, indent: usize) {
    for TeammateCredentials { name, role, .. } in rotation.teammates.iter().filter(|it| !it.has_new)
    {
        let line = format!(
            "a new credential for {name}: muster operator add {name} --role {role} --file {name}-new.operator"
        );
        screen.paragraph(indent, plain(line));
    }
}

/// What the operator agrees to by dropping the other keys.
pub fn render_consequences(mut screen: Screen, rotation: &Rotation, kept: Kept) -> String {
    let subject = subject_of(rotation);
    let dropped = kept.dropped();
    let refused = match subject {
        Some(Subject::Coordinator) => {
            "identity of the coordinator is refused by the nodes and by this secrets file"
        }
        Some(Subject::Tokens) => "pool tokens are refused, also in the user-data of new machines",
        // A secrets file from the middle of a rotation has the old keys too.
        Some(Subject::Ca) | None if matches!(kept, Kept::Old) => {
            "identity, credentials and pool tokens are refused, also in the user-data of new machines"
        }
        Some(Subject::Ca) | None => {
            "secrets file, identity, credentials and pool tokens are refused, also in the user-data of new machines"
        }
    };
    screen.paragraph(0, bold(format!("After this, the {dropped} {refused}.")));
    let mut list = |heading: &str, names: Vec<String>| {
        if !names.is_empty() {
            let line = format!("{heading}: {}.", names.join(", "));
            screen.paragraph(0, coloured(line, Phase::Waiting));
        }
    };
    if subject != Some(Subject::Coordinator) {
        let heading =
            format!("These pending machines are refused if they have {dropped} user-data");
        list(&heading, rotation.pending.clone());
    }
    if subject == Some(Subject::Ca) {
        // Such an agent reads its token again only when it connects, so the last handshake may mislead.
        let too_old = rotation.lagging.iter().filter(|it| it.cause == "too-old");
        list(
            &format!(
                "These agents are too old to follow, and are locked out if their machine has {dropped} user-data"
            ),
            too_old.map(|it| it.name.clone()).collect(),
        );
        let short = rotation.pools.iter().filter(|pool| pool.missing > 0);
        list(
            "These pools lack machines, which are locked out if they exist and have not followed",
            short
                .map(|it| format!("{} ({})", it.name, it.missing))
                .collect(),
        );
        let teammates = |keeps_access| {
            let all = rotation.teammates.iter();
            let chosen = all.filter(|it| kept.suits_teammate(it) == keeps_access);
            chosen.map(|it| it.name.clone()).collect()
        };
        list("These teammates lose access", teammates(false));
        list(
            "These teammates keep access; revoke any that you do not know",
            teammates(true),
        );
    }
    if subject == Some(Subject::Coordinator) {
        let too_old = rotation.lagging.iter().filter(|it| it.cause == "too-old");
        list(
            "These agents are too old to refuse it, until `muster agent upgrade`",
            too_old.map(|it| it.name.clone()).collect(),
        );
    }
    show_locked_out(&mut screen, rotation, kept);
    screen.finish()
}

fn show_locked_out(screen: &mut Screen, rotation: &Rotation, kept: Kept) {
    if locked_out(rotation, kept).is_empty() {
        return;
    }
    screen.paragraph(0, plain("These nodes would be locked out:"));
    for node in rotation.lagging.iter().filter(|it| !kept.suits_node(it)) {
        let line = format!("{} {}", node.name, why(rotation, node));
        screen.paragraph(2, coloured(line, Phase::Failed));
    }
    screen.paragraph(0, plain(WAY_BACK));
}
