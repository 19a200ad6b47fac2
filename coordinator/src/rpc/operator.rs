//! The calls of the command line.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_core::Checked;
use muster_core::model::TestRequest;
use muster_core::model::Time;
use muster_core::planner::{Declined, Planner};
use muster_proto::v1::node_request::Verb;
use muster_proto::v1::operator_server::Operator;
use muster_proto::v1::{
    self, AddOperatorRequest, AddOperatorResponse, ApplyRequest, ApplyResponse, BackupFile,
    BackupRequest, EventList, ExplainRequest, Explanation, HistoryRequest, KubeconfigRequest,
    KubeconfigResponse, ListOperatorsRequest, LogLines, NodeNames, NodeRequest, OfferRequest,
    OfferResponse, OperatorList, Outcome, OverviewRequest, OverviewResponse, PlanResponse,
    PushRequest, RefoundRequest, RestoreClusterRequest, RestoreClusterResponse, RestoreRequest,
    RevokeOperatorRequest, WatchRequest,
};
use muster_proto::v1::{
    Chunk, GetSnapshotRequest, ListSnapshotsRequest, SaveSnapshotRequest, SaveSnapshotResponse,
    SnapshotEntry, SnapshotList,
};
use muster_proto::{NodeName, Secret};
use tonic::{Request, Response, Status, Streaming};

use super::access::Access;
use super::views::{self, Stream};
use super::{
    NO_SPEC, abandonable, backups, bundle, exec, invalid, kubeconfigs, operating, pushes,
    restoring, rotation, snapshots, specs, teammates, transfer,
};
use crate::archive::Archive;
use crate::artifacts::Artifacts;
use crate::control::{ApplyOptions, Control, Keys, State};
use crate::history::Kind;
use crate::operators::Role;
use crate::random::fill_random;
use crate::secrets::Secrets;

const MAX_AWAITED_MACHINES: usize = 20_000;
const SECRETS_EDITED: &str = "this secrets file differs from the coordinator's, because it has been edited or keys have been rotated since; use the present one";

type Answer<T> = Result<Response<T>, Status>;

pub struct OperatorService {
    pub control: Control,
    pub artifacts: Artifacts,
    pub archive: Archive,
}

fn declined(declined: Declined) -> Status {
    Status::failed_precondition(declined.to_string())
}

/// During a rotation, a copy of the secrets file from any of its stages will do.
fn check_digest(keys: &Keys, sha256: &str) -> Result<(), Status> {
    let accepted = keys.secrets.accepted_digests().map_err(invalid)?;
    if accepted.iter().any(|digest| digest.to_string() == sha256) {
        Ok(())
    } else {
        Err(invalid(SECRETS_EDITED))
    }
}

fn parse_names(list: NodeNames) -> Result<BTreeSet<NodeName>, Status> {
    list.names
        .iter()
        .map(|name| name.parse().map_err(invalid))
        .collect()
}

impl OperatorService {
    /// The request's content, if its caller has this role.
    fn authorise<T>(&self, role: Role, request: Request<T>) -> Result<(Access, T), Status> {
        Ok((
            Access::of(&self.control, &request, role)?,
            request.into_inner(),
        ))
    }

    /// Returns the coordinator's own keys, or else those in the secrets file that the owner has sent.
    /// If there are both, they must agree.
    fn keys(&self, secrets: Option<&Secret>) -> Result<Arc<Keys>, Status> {
        let sent = secrets
            .map(|text| Secrets::parse(text.expose()))
            .transpose()
            .map_err(|error| invalid(format_args!("the secrets file {error}")))?;
        let own = self.control.keys.borrow().clone();
        match (own, sent) {
            (Some(own), Some(sent)) => {
                let digest = sent.active_digest().map_err(invalid)?;
                check_digest(&own, &digest.to_string())?;
                Ok(own)
            }
            (Some(own), None) => Ok(own),
            (None, Some(sent)) => Ok(Arc::new(Keys::new(sent).map_err(invalid)?)),
            (None, None) => Err(invalid("the first `apply` needs the secrets file")),
        }
    }

    async fn act(
        &self,
        access: &Access,
        kind: Kind,
        node: Option<&NodeName>,
        act: impl FnOnce(&mut Planner, Time) -> Result<String, Declined> + Send + 'static,
    ) -> Answer<Outcome> {
        let acted = self
            .control
            .act(access.action(kind, node.cloned()), |state| {
                state.wake_pending_machines();
                let message = state
                    .with_planner(act)
                    .ok_or_else(|| Status::failed_precondition(NO_SPEC))?
                    .map_err(declined)?;
                Ok((
                    Outcome {
                        message: message.clone(),
                    },
                    message,
                ))
            });
        acted.await.map(Response::new)
    }
}

fn audit_text(applied: &ApplyResponse, options: &ApplyOptions) -> String {
    let mut text = format!("applied spec {}", applied.generation);
    if !applied.changed {
        text += ", unchanged";
    }
    if let Some(number) = options.provenance.rollback_to {
        text += &format!(", as a rollback to spec {number}");
    }
    if options.disrupt {
        text += ", with consent to disrupt";
    }
    if options.found {
        text += ", with --found";
    }
    if !applied.changed_keys.is_empty() {
        text += &format!(", changing {}", applied.changed_keys.join(", "));
    }
    text
}

#[tonic::async_trait]
impl Operator for OperatorService {
    type WatchStream = Stream<v1::Status>;
    type LogsStream = Stream<LogLines>;
    type EventsStream = Stream<EventList>;
    type GetSnapshotStream = transfer::Chunks;
    type ExecStream = Stream<v1::ExecResponse>;
    type BundleStream = Stream<v1::BundlePart>;

    async fn apply(&self, request: Request<ApplyRequest>) -> Answer<ApplyResponse> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let (spec, provenance) =
            specs::requested(&self.control, &self.artifacts, &access, &request).await?;
        let keys = self.keys(request.secrets.as_ref())?;
        let ApplyRequest {
            found,
            disrupt,
            generation,
            secrets_sha256,
            shown,
            for_restore,
            ..
        } = request;
        if !secrets_sha256.is_empty() {
            check_digest(&keys, &secrets_sha256)?;
        }
        let shown = shown.map(parse_names).transpose()?;
        let options = ApplyOptions {
            found,
            disrupt,
            generation,
            shown,
            for_restore,
            provenance,
        };
        let applied = self
            .control
            .act(access.action(Kind::Apply, None), move |state| {
                if disrupt
                    && state
                        .planner()
                        .is_some_and(|planner| planner.awaits_reports(state.now()))
                {
                    return Err(Status::unavailable(
                        "it has only just started, and takes consent once its nodes have reported",
                    ));
                }
                // Losing a race is no fault of the request, unlike the refusals of `apply`.
                if let Some(planner) = state.planner()
                    && let Some(generation) = generation
                {
                    planner
                        .expect_generation(generation, &spec.spec, &spec.inputs)
                        .map_err(declined)?;
                }
                let applied = state.apply(spec, keys, options.clone()).map_err(invalid)?;
                let words = audit_text(&applied, &options);
                Ok((applied, words))
            });
        applied.await.map(Response::new)
    }

    /// Not for viewers: a diff shows files, and answers questions about secrets.
    async fn plan(&self, request: Request<ApplyRequest>) -> Answer<PlanResponse> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let (Checked { spec, inputs, .. }, provenance) =
            specs::requested(&self.control, &self.artifacts, &access, &request).await?;
        let preview = if request.only_if_disruptive {
            Planner::preview_if_disruptive_until
        } else {
            Planner::preview_until
        };
        // The preview renders every node's plan, so it works on a copy, outside the control loop.
        let copy = self
            .control
            .read(|state| {
                state
                    .planner()
                    .map(|planner| (planner.clone(), state.now()))
            })
            .await?;
        let Some((planner, now)) = copy else {
            return Ok(Response::new(PlanResponse {
                changed: true,
                ..PlanResponse::default()
            }));
        };
        let warnings = planner.dropped_overrides(&spec, &provenance.set_keys);
        abandonable::run(move |is_abandoned| preview(&planner, spec, inputs, now, is_abandoned))
            .await?
            .map(|planned| {
                Response::new(PlanResponse {
                    warnings,
                    ..planned
                })
            })
            .map_err(invalid)
    }

    async fn list_specs(&self, request: Request<v1::ListSpecsRequest>) -> Answer<v1::SpecList> {
        self.authorise(Role::Viewer, request)?;
        Ok(Response::new(self.control.read(State::list_specs).await?))
    }

    /// Not for viewers: a spec has the text of files and hooks, and the distro's settings.
    async fn get_spec(&self, request: Request<v1::GetSpecRequest>) -> Answer<v1::StoredSpec> {
        let (_, request) = self.authorise(Role::Admin, request)?;
        specs::get(&self.control, &self.artifacts, request.generation)
            .await
            .map(Response::new)
    }

    async fn issue_kubeconfig(
        &self,
        request: Request<v1::IssueKubeconfigRequest>,
    ) -> Answer<KubeconfigResponse> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        kubeconfigs::issue(&self.control, &access, request)
            .await
            .map(Response::new)
    }

    async fn kubeconfig(&self, request: Request<KubeconfigRequest>) -> Answer<KubeconfigResponse> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        let asked = self
            .control
            .change(State::fetch_kubeconfig)
            .await?
            .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
        let kubeconfig = asked
            .map_err(declined)?
            .await
            .map_err(|_| crate::control::Stopped)?
            .map_err(declined)?;
        self.control
            .audit(
                access.author(),
                Kind::Kubeconfig,
                None,
                "fetched the admin kubeconfig",
            )
            .await;
        Ok(Response::new(KubeconfigResponse {
            kubeconfig: Some(kubeconfig),
        }))
    }

    async fn act_on_node(&self, request: Request<NodeRequest>) -> Answer<Outcome> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let name: NodeName = request.name.parse().map_err(invalid)?;
        let address = match request.address.as_str() {
            "" => None,
            text => Some(text.parse().map_err(invalid)?),
        };
        let kind = match request.verb() {
            Verb::Approve => Kind::Approve,
            Verb::Remove => Kind::Remove,
            Verb::Retry => Kind::Retry,
            Verb::Reset => Kind::Reset,
            Verb::Unspecified => {
                return Err(Status::unimplemented(
                    "this coordinator does not know that action; upgrade it",
                ));
            }
        };
        let node = name.clone();
        let act = move |planner: &mut Planner, now| match request.verb() {
            Verb::Approve => planner.approve(&name, address, now),
            Verb::Remove if request.only_if_offline => {
                planner.prune(&name, request.seen.as_ref(), now)
            }
            Verb::Remove => {
                planner.remove(&name, address, !request.no_drain, now, &mut fill_random)
            }
            Verb::Reset => planner.reset(&name, request.confirmed, now, &mut fill_random),
            Verb::Retry | Verb::Unspecified => planner.retry(&name, now),
        };
        self.act(&access, kind, Some(&node), act).await
    }

    async fn operate_nodes(&self, request: Request<v1::OperateNodesRequest>) -> Answer<Outcome> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let command = operating::Command::parse(request)?;
        let node = command.only_node().cloned();
        let act = move |planner: &mut Planner, now| command.carry_out(planner, now);
        self.act(&access, Kind::Operate, node.as_ref(), act).await
    }

    async fn cancel_rollout(&self, request: Request<v1::CancelRolloutRequest>) -> Answer<Outcome> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        let cancel = |planner: &mut Planner, now| Ok(planner.cancel_rollout(now));
        self.act(&access, Kind::Operate, None, cancel).await
    }

    async fn test_fabric(&self, request: Request<v1::TestFabricRequest>) -> Answer<Outcome> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let selection = if request.nodes.is_empty() && request.pool.is_empty() {
            None
        } else {
            Some(operating::parse_selection(&request.nodes, &request.pool)?)
        };
        let consent = if request.disturb_work {
            TestRequest::DespiteWork
        } else {
            TestRequest::IfIdle
        };
        let test =
            move |planner: &mut Planner, now| planner.test_fabric(selection.as_ref(), consent, now);
        self.act(&access, Kind::FabricCommand, None, test).await
    }

    async fn cancel_fabric_tests(
        &self,
        request: Request<v1::CancelFabricTestsRequest>,
    ) -> Answer<Outcome> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        let cancel = |planner: &mut Planner, now| Ok(planner.cancel_fabric_tests(now));
        self.act(&access, Kind::FabricCommand, None, cancel).await
    }

    async fn upgrade_agents(&self, request: Request<v1::UpgradeAgentsRequest>) -> Answer<Outcome> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let release = super::agent_release::parse(&self.artifacts, &request).await?;
        let skipped = request
            .skipped
            .iter()
            .map(|name| name.parse().map_err(invalid));
        let skipped = skipped.collect::<Result<_, _>>()?;
        let upgrade =
            move |planner: &mut Planner, now| planner.upgrade_agents(release, skipped, now);
        self.act(&access, Kind::AgentCommand, None, upgrade).await
    }

    async fn cancel_agent_upgrade(
        &self,
        request: Request<v1::CancelAgentUpgradeRequest>,
    ) -> Answer<Outcome> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        let cancel = |planner: &mut Planner, now| Ok(planner.cancel_agent_upgrade(now));
        self.act(&access, Kind::AgentCommand, None, cancel).await
    }

    async fn rotate(&self, request: Request<v1::RotateRequest>) -> Answer<v1::Rotation> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        rotation::rotate(&self.control, &access, request)
            .await
            .map(Response::new)
    }

    async fn get_rotation(&self, request: Request<v1::GetRotationRequest>) -> Answer<v1::Rotation> {
        self.authorise(Role::Admin, request)?;
        rotation::get(&self.control).await.map(Response::new)
    }

    async fn report_fabric(
        &self,
        request: Request<v1::FabricReportRequest>,
    ) -> Answer<v1::FabricReport> {
        let (_, request) = self.authorise(Role::Viewer, request)?;
        let pool = match request.pool.as_str() {
            "" => None,
            name => Some(name.parse().map_err(invalid)?),
        };
        let read = self
            .control
            .read(move |state| Some(state.planner()?.fabric_report(pool.as_ref(), state.now())));
        let report = read
            .await?
            .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
        Ok(Response::new(report))
    }

    async fn refound(&self, request: Request<RefoundRequest>) -> Answer<Outcome> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        self.act(&access, Kind::Refound, None, |planner, _| planner.refound())
            .await
    }

    async fn restore_cluster(
        &self,
        request: Request<RestoreClusterRequest>,
    ) -> Answer<RestoreClusterResponse> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        restoring::restore_cluster(&self.control, &self.archive, &access, request)
            .await
            .map(Response::new)
    }

    async fn list_certificates(
        &self,
        request: Request<v1::ListCertificatesRequest>,
    ) -> Answer<v1::CertificateList> {
        self.authorise(Role::Viewer, request)?;
        let read = self
            .control
            .read(|state| Some(state.planner()?.certificates(state.now())));
        let list = read
            .await?
            .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
        Ok(Response::new(list))
    }

    async fn renew_certificates(
        &self,
        request: Request<v1::RenewCertificatesRequest>,
    ) -> Answer<Outcome> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let names = Vec::from_iter(parse_names(NodeNames {
            names: request.nodes,
        })?);
        let renew = move |planner: &mut Planner, now| planner.renew_certificates(&names, now);
        self.act(&access, Kind::Certs, None, renew).await
    }

    async fn cancel_renewals(
        &self,
        request: Request<v1::CancelRenewalsRequest>,
    ) -> Answer<Outcome> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        let cancel = |planner: &mut Planner, now| Ok(planner.cancel_renewals(now));
        self.act(&access, Kind::Certs, None, cancel).await
    }

    async fn backup(&self, request: Request<BackupRequest>) -> Answer<BackupFile> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        backups::take(&self.control, &access)
            .await
            .map(Response::new)
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> Answer<Outcome> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        let keys = self.keys(request.secrets.as_ref())?;
        backups::restore(&self.control, &access, keys, request)
            .await
            .map(Response::new)
    }

    async fn exec(&self, request: Request<v1::ExecRequest>) -> Answer<Self::ExecStream> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        exec::exec(&self.control, access, request)
            .await
            .map(Response::new)
    }

    async fn bundle(&self, request: Request<v1::BundleRequest>) -> Answer<Self::BundleStream> {
        let (access, _) = self.authorise(Role::Viewer, request)?;
        bundle::bundle(&self.control, &self.archive, access)
            .await
            .map(Response::new)
    }

    async fn save_snapshot(
        &self,
        request: Request<SaveSnapshotRequest>,
    ) -> Answer<SaveSnapshotResponse> {
        let (access, _) = self.authorise(Role::Admin, request)?;
        snapshots::save(&self.control, &self.archive, &access)
            .await
            .map(Response::new)
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Answer<SnapshotList> {
        let (_, request) = self.authorise(Role::Viewer, request)?;
        if request.as_last_read {
            return Ok(Response::new(self.archive.known()));
        }
        snapshots::list(&self.control, &self.archive)
            .await
            .map(Response::new)
    }

    async fn get_snapshot(
        &self,
        request: Request<GetSnapshotRequest>,
    ) -> Answer<Self::GetSnapshotStream> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        snapshots::get(&self.control, &self.archive, access, &request.name)
            .await
            .map(Response::new)
    }

    async fn push_snapshot(&self, request: Request<Streaming<Chunk>>) -> Answer<SnapshotEntry> {
        let (access, chunks) = self.authorise(Role::Admin, request)?;
        snapshots::push(&self.control, &self.archive, &access, chunks)
            .await
            .map(Response::new)
    }

    async fn offer(&self, request: Request<OfferRequest>) -> Answer<OfferResponse> {
        let (_, request) = self.authorise(Role::Admin, request)?;
        pushes::offer(&self.control, &self.artifacts, &request.sha256)
            .await
            .map(Response::new)
    }

    async fn push(&self, request: Request<Streaming<PushRequest>>) -> Answer<Outcome> {
        let (access, parts) = self.authorise(Role::Admin, request)?;
        tokio::select! {
            received = pushes::receive(&self.artifacts, parts) => received?,
            refusal = access.revoked() => return Err(refusal),
        }
        Ok(Response::new(Outcome::default()))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Answer<Self::WatchStream> {
        let (access, request) = self.authorise(Role::Viewer, request)?;
        if request.machines.len() > MAX_AWAITED_MACHINES {
            return Err(invalid(format_args!(
                "at most {MAX_AWAITED_MACHINES} machines can be waited for; wait for their pools"
            )));
        }
        Ok(Response::new(views::watch(
            self.control.clone(),
            access,
            request,
        )))
    }

    async fn explain(&self, request: Request<ExplainRequest>) -> Answer<Explanation> {
        let (_, request) = self.authorise(Role::Viewer, request)?;
        views::explain(&self.control, &request.name)
            .await
            .map(Response::new)
    }

    async fn logs(&self, request: Request<HistoryRequest>) -> Answer<Self::LogsStream> {
        let (access, request) = self.authorise(Role::Viewer, request)?;
        views::logs(&self.control, access, request)
            .await
            .map(Response::new)
    }

    async fn events(&self, request: Request<HistoryRequest>) -> Answer<Self::EventsStream> {
        let (access, request) = self.authorise(Role::Viewer, request)?;
        views::events(&self.control, access, &request)
            .await
            .map(Response::new)
    }

    async fn overview(&self, request: Request<OverviewRequest>) -> Answer<OverviewResponse> {
        let (_, request) = self.authorise(Role::Viewer, request)?;
        let overview = match request.node.as_str() {
            "" => views::overview(&self.control).await,
            name => views::overview_of(&self.control, name).await,
        };
        overview.map(Response::new)
    }

    async fn add_operator(
        &self,
        request: Request<AddOperatorRequest>,
    ) -> Answer<AddOperatorResponse> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        teammates::add(&self.control, &access, request)
            .await
            .map(Response::new)
    }

    async fn revoke_operator(&self, request: Request<RevokeOperatorRequest>) -> Answer<Outcome> {
        let (access, request) = self.authorise(Role::Admin, request)?;
        teammates::revoke(&self.control, &access, &request.name)
            .await
            .map(Response::new)
    }

    async fn list_operators(&self, request: Request<ListOperatorsRequest>) -> Answer<OperatorList> {
        self.authorise(Role::Admin, request)?;
        Ok(Response::new(teammates::list(&self.control)))
    }
}
