//! Turns the tests that fail into one diagnosis, and says which reasons it takes the place of.

use std::time::Duration;

use muster_proto::text::{excerpt, printable, with_their_lines};
use muster_proto::v1::{ConnectFailure, Phase, Text};

use super::{peers, probes};
use crate::distro::services;
use crate::model::{Cause, Diagnosis, Init, Intent, Kubelet, Membership, Reason, Time, Witnesses};
use crate::planner::assignment::target;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::observed::health;
use crate::planner::observed::symptoms::{Destination, Fault, FaultKind};
use crate::planner::standing::condition::Condition;
use crate::spec::Role;

/// A reading of a clock can be half a minute old when it arrives.
const WRONG_CLOCK: Duration = Duration::from_secs(120);
const QUOTED_CHARS: usize = 300;

/// Gives a node's condition the cause that the tests have found, if they know better. Its phase stays.
pub(crate) fn explain(
    cx: &Context,
    node: EnrolledNode,
    condition: Condition,
    now: Time,
) -> Condition {
    let Condition { phase, reason } = condition;
    let diagnosis = if is_open_to_diagnosis(node, phase, reason.as_ref()) {
        diagnose(cx, node, reason.as_ref(), now)
    } else {
        None
    };
    let reason = match (diagnosis, reason) {
        (None, reason) => reason,
        (Some(diagnosis), Some(Reason::Task { activity, .. })) => Some(Reason::TaskHindered {
            activity,
            diagnosis,
        }),
        (Some(diagnosis), Some(Reason::Failed { node, what, detail })) => {
            let detail = format!("{diagnosis} | {detail}");
            Some(Reason::Failed { node, what, detail })
        }
        (Some(diagnosis), _) => Some(Reason::Diagnosed(diagnosis)),
    };
    Condition { phase, reason }
}

/// Whether the reason only tells a symptom of this node's own.
fn is_open_to_diagnosis(node: EnrolledNode, phase: Phase, reason: Option<&Reason>) -> bool {
    let Some(reason) = reason else {
        return true;
    };
    match reason {
        Reason::Task { .. } | Reason::Failed { .. } | Reason::Predecessor(_) => true,
        // These say what must be done about the whole cluster.
        Reason::NewestSurvivor { .. } | Reason::QuorumLost(_) => false,
        _ => match reason.kind() {
            Cause::Kubelet | Cause::NetworkPlugin => true,
            Cause::Api | Cause::Etcd => node.pool.is_infrastructure(),
            _ => phase == Phase::Ready,
        },
    }
}

/// Causes come before what they can cause.
fn diagnose(
    cx: &Context,
    node: EnrolledNode,
    reason: Option<&Reason>,
    now: Time,
) -> Option<Diagnosis> {
    let of_machine = |kind| fault_of_machine(cx, node, kind, now);
    of_machine(FaultKind::DiskFull)
        .or_else(|| of_machine(FaultKind::ServiceStopped))
        .or_else(|| wrong_clock(node))
        .or_else(|| unreachable_endpoint(cx, node, now))
        .or_else(|| peers::diagnose(cx, node, now))
        .or_else(|| of_machine(FaultKind::ServiceExits))
        .or_else(|| of_machine(FaultKind::PodDoesNotStart))
        .or_else(|| lost_cni_config(cx, node, reason?))
        .or_else(|| vanished_data(node, reason?))
        .or_else(|| unreachable_kubelet(cx, node, now))
}

fn counting_fault<'a>(
    cx: &Context,
    node: EnrolledNode<'a>,
    kind: FaultKind,
    now: Time,
) -> Option<&'a Fault> {
    let mut faults = node
        .state
        .observed()
        .symptoms
        .as_ref()?
        .confirmed_faults(now);
    faults.find(|fault| fault.kind == kind && counts(cx, node, fault, now))
}

/// Whether the fault is neither muster's own doing, nor what follows from another.
fn counts(cx: &Context, node: EnrolledNode, fault: &Fault, now: Time) -> bool {
    match fault.kind {
        FaultKind::DiskFull | FaultKind::ServiceExits => true,
        FaultKind::ServiceStopped => {
            let is_started = node.has_joined() || fault.subject == "haproxy";
            is_started && cx.jobs.of_node(node.name).is_none() && !cx.operations.has_step(node.name)
        }
        // The API server exits without etcd, and the others without the API server.
        FaultKind::PodDoesNotStart => match fault.subject.as_str() {
            "etcd" => true,
            "kube-apiserver" if node.pool.has(Role::Etcd) => health::etcd_is_healthy(cx, node, now),
            "kube-apiserver" => health::check_quorum(cx).is_ok(),
            _ => node.observed().serves_api,
        },
    }
}

fn fault_of_machine(
    cx: &Context,
    node: EnrolledNode,
    kind: FaultKind,
    now: Time,
) -> Option<Diagnosis> {
    let fault = counting_fault(cx, node, kind, now)?;
    // The subject goes into a command that an operator may copy, so it must be one that was asked about.
    if !services::is_examined(target::place(cx, node), &fault.subject) {
        return None;
    }
    let subject = fault.subject.clone();
    let is_service = services::names(target::place(cx, node)).contains(&subject.as_str());
    let os = node.facts().and_then(|facts| facts.os.as_ref());
    let init = if os.is_some_and(|os| os.init == "openrc") {
        Init::OpenRc
    } else {
        Init::Systemd
    };
    Some(match kind {
        FaultKind::DiskFull => Diagnosis::DiskFull { folder: subject },
        FaultKind::ServiceStopped => Diagnosis::ServiceStopped {
            service: subject,
            init,
        },
        FaultKind::ServiceExits if subject == "kubelet" && !is_service => Diagnosis::KubeletExits {
            last_words: quoted(cx, node, &fault.detail),
        },
        FaultKind::ServiceExits => Diagnosis::ServiceExits {
            service: subject,
            last_words: quoted(cx, node, &fault.detail),
            init,
        },
        FaultKind::PodDoesNotStart => Diagnosis::PodDoesNotStart {
            pod: subject,
            reason: quoted(cx, node, &fault.detail),
        },
    })
}

/// A line of a log, which an agent reports as it is.
fn quoted(cx: &Context, node: EnrolledNode, line: &str) -> String {
    if line.is_empty() {
        return "its log does not say why".to_owned();
    }
    let mut secrets = Vec::from_iter(cx.config.lasting_secrets().cloned());
    if let Some(Intent::Found(credential) | Intent::Join { credential, .. }) =
        cx.jobs.intent_of_node(node.name)
    {
        secrets.extend(credential.secrets().map(Clone::clone));
    }
    let secrets = with_their_lines(secrets);
    let secrets = Vec::from_iter(&secrets);
    let masked = Text::marking(line, &secrets).masked();
    // The kubelet quotes its errors several times over.
    excerpt(&printable(&masked.replace(['\\', '"'], "")), QUOTED_CHARS)
}

/// The log file of the static pod that keeps the node from working, if it has one.
pub(crate) fn failing_pod_log<'a>(
    cx: &Context,
    node: EnrolledNode<'a>,
    now: Time,
) -> Option<&'a str> {
    let fault = counting_fault(cx, node, FaultKind::PodDoesNotStart, now)?;
    fault
        .log
        .starts_with("/var/log/pods/")
        .then_some(&fault.log)
}

fn wrong_clock(node: EnrolledNode) -> Option<Diagnosis> {
    let offset = node.observed().clock_offset?;
    // It is given in whole minutes, so that the sentence stays the same from one reading to the next.
    let by = Duration::from_secs(offset.unsigned_abs().saturating_add(30) / 60 * 60);
    (by > WRONG_CLOCK).then_some(Diagnosis::WrongClock {
        by,
        is_ahead: offset > 0,
    })
}

fn unreachable_endpoint(cx: &Context, node: EnrolledNode, now: Time) -> Option<Diagnosis> {
    let symptoms = node.observed().symptoms.as_ref()?;
    // A server needs the endpoint only to join, and many load balancers drop its calls to itself.
    let needs_endpoint =
        probes::is_joining(cx, node) || (node.has_joined() && !node.pool.is_server());
    if !needs_endpoint {
        return None;
    }
    let host = cx.view().endpoint.as_ref()?;
    let others = Witnesses(cx.examinations.reaching_endpoint);
    probes::endpoint_ports(cx, node)
        .into_iter()
        .find_map(|port| {
            let failure = symptoms
                .confirmed_failure(Destination::Endpoint(port), now)?
                .failure;
            Some(if failure == ConnectFailure::NameNotResolved {
                Diagnosis::NameNotResolved {
                    name: host.to_string(),
                    others,
                }
            } else {
                Diagnosis::EndpointUnreachable {
                    endpoint: host.with_port(port),
                    failure,
                    others,
                }
            })
        })
}

fn lost_cni_config(cx: &Context, node: EnrolledNode, reason: &Reason) -> Option<Diagnosis> {
    if reason.kind() != Cause::Kubelet && reason.kind() != Cause::NetworkPlugin {
        return None;
    }
    let lacks_network = cx.node_list.last_of(node.name)?.kubelet.lacks_network();
    // After a restart or a reboot, the plugin's pod may not have written its config yet.
    let has_had_network =
        cx.node_list.is_no_longer_ready(node.name) && !cx.operations.has_step(node.name);
    if !lacks_network || !has_had_network {
        return None;
    }
    let mut listed = cx.node_list.last()?.values();
    listed
        .any(|other| other.kubelet == Kubelet::Ready)
        .then_some(Diagnosis::CniConfigLost)
}

fn vanished_data(node: EnrolledNode, reason: &Reason) -> Option<Diagnosis> {
    let is_own_predecessor =
        matches!(reason, Reason::Predecessor(name) if name == node.name.as_str());
    // The note of its last start is in the agent's own folder, which a new machine lacks.
    let has_lost_data = node.record.running.is_some() && node.membership() == Membership::Blank;
    (is_own_predecessor && has_lost_data).then_some(Diagnosis::DataVanished)
}

fn unreachable_kubelet(cx: &Context, node: EnrolledNode, now: Time) -> Option<Diagnosis> {
    let address = *cx.examinations.kubelets.get(node.name)?;
    let observer = cx.observer()?;
    let failed = observer
        .observed()
        .symptoms
        .as_ref()?
        .confirmed_failure(Destination::Node(address), now)?;
    // A machine that has lost its power counts as connected for a while.
    let is_up = node.observed().at > failed.since;
    let is_undisturbed = cx.jobs.of_node(node.name).is_none() && !cx.operations.has_step(node.name);
    // A kubelet that is down refuses as well, and that is about to be confirmed.
    let has_faults = node
        .observed()
        .symptoms
        .as_ref()
        .is_some_and(|it| it.has_faults());
    // The spec may give all kubelets another port.
    let does_any_answer = || {
        let mut others = cx.examinations.kubelets.values();
        others.any(|other| {
            observer
                .probes()
                .found(&Destination::Node(*other).probe_name())
                .is_some()
        })
    };
    let is_telling =
        is_up && is_undisturbed && node.has_joined() && !has_faults && does_any_answer();
    is_telling.then(|| Diagnosis::KubeletUnreachable {
        from: observer.name.clone(),
        port: address.port(),
        failure: failed.failure,
    })
}
