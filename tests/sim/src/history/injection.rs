//! Makes each fault happen, where it can.

use muster_core::model::Operation;
use muster_core::planner::Selection;
use muster_core::spec::{Renew, Spec, Version};

use super::History;
use super::departure::Way;
use crate::cluster::Writes;
use crate::fault::{Fault, Severity};
use crate::machine::{Machine, Role};
use crate::specs::{set_max_pods, versions};

/// Two minutes, an hour, and longer than a certificate lasts.
const CLOCK_JUMPS_MS: [i64; 3] = [120_000, 3_600_000, 400 * 86_400_000];

impl History {
    pub(super) fn inject(&mut self, fault: Fault) {
        let index = self.sim.rng.usize(..self.sim.world.machines.len());
        if self.is_possible(fault, index) {
            let subject = if strikes_a_machine(fault) {
                self.sim.world.machines[index].name.as_str()
            } else {
                ""
            };
            self.note(format!("{fault:?} {subject}").trim_end());
            self.carry_out(fault, index);
        } else if self.sim.planner.is_none() {
            self.inject(Fault::StartCoordinator);
        }
    }

    fn is_possible(&self, fault: Fault, index: usize) -> bool {
        let role = self.sim.world.machines[index].role;
        let has_coordinator = self.sim.planner.is_some();
        match fault {
            Fault::RebuildMachine => self.can_be_spared(index),
            Fault::ToggleLying => role == Role::Worker,
            Fault::RemoveNode | Fault::ResetNode => {
                has_coordinator && self.departure.is_none() && self.can_be_spared(index)
            }
            Fault::FollowUpDeparture => has_coordinator && self.departure.is_some(),
            Fault::ToggleSnapshotFailure => role == Role::Server,
            // A start of HAProxy that follows no new config is not modelled.
            Fault::RestartNode => has_coordinator && role != Role::LoadBalancer,
            Fault::RestoreCluster | Fault::DestroyServers => {
                has_coordinator && self.departure.is_none()
            }
            Fault::LoseQuorum => {
                has_coordinator && self.departure.is_none() && role == Role::Server
            }
            Fault::FollowAdvice
            | Fault::SaveSnapshot
            | Fault::ApplySameSpec
            | Fault::ChangeLabels
            | Fault::ChangeSettings
            | Fault::Upgrade
            | Fault::RenewCertificates
            | Fault::RebootNode
            | Fault::ToggleMaintenance
            | Fault::ToggleAutomaticRenewal
            | Fault::AdvanceRotation
            | Fault::ReverseRotation
            | Fault::Consent => has_coordinator,
            _ => true,
        }
    }

    /// Wiping this machine leaves the cluster, if there is one, a quorum's worth of disks.
    fn can_be_spared(&self, index: usize) -> bool {
        let world = &self.sim.world;
        let machine = &world.machines[index];
        match (machine.role, &self.departure) {
            (Role::LoadBalancer, _) => false,
            (Role::Worker, None) => true,
            (Role::Worker, Some(departure)) => departure.index != index,
            (Role::Server, Some(_)) => false,
            (Role::Server, None) => {
                let others_are_settled = world.is_whole()
                    && world
                        .machines
                        .iter()
                        .all(|it| it.on && !it.is_marked_as_superseded())
                    && self.sim.spec.pools[&machine.pool].count >= 3;
                let record = &self.sim.store.cluster;
                let is_unfounded = record.ca.is_none()
                    && record.founder.is_none()
                    && !world.machines.iter().any(|it| it.is_marked_as_member());
                others_are_settled || is_unfounded
            }
        }
    }

    fn ask_for(&mut self, operation: Operation, index: usize) {
        let name = self.sim.world.machines[index].enrolled_as.clone();
        let is_in_maintenance = self
            .sim
            .store
            .nodes
            .get(&name)
            .is_some_and(|it| it.in_maintenance);
        let selection = Selection::Nodes([name].into());
        let answer = if operation == Operation::Drain && is_in_maintenance {
            self.sim.resume(&selection)
        } else {
            self.sim.request(operation, &selection)
        };
        self.note(&format!(
            "  {}",
            answer.unwrap_or_else(|declined| declined.to_string())
        ));
    }

    fn carry_out(&mut self, fault: Fault, index: usize) {
        let sim = &mut self.sim;
        let machine_count = sim.world.machines.len();
        let machine = &mut sim.world.machines[index];
        match fault {
            Fault::MendMachine => {
                machine.on = true;
                machine.cut_off = false;
            }
            Fault::CrashAgent => machine.crash_agent(),
            Fault::CutPower => {
                machine.cut_power();
                self.note_outage(index);
            }
            Fault::CutOff => machine.cut_off = true,
            Fault::DropConnection => machine.agent.connected = false,
            Fault::RebuildMachine => self.rebuild(index),
            Fault::ToggleLying if machine.mimics.is_some() => machine.mimics = None,
            Fault::ToggleLying => machine.mimics = Some(sim.rng.usize(..machine_count)),
            Fault::DeleteFiles => machine.delete_folder("/etc/sysctl.d/"),
            Fault::StopCoordinator => sim.stop_coordinator(),
            Fault::StartCoordinator => sim.start_coordinator(),
            Fault::JumpClock => {
                let direction = if sim.rng.bool() { 1 } else { -1 };
                sim.skew += direction * sim.rng.choice(CLOCK_JUMPS_MS).unwrap();
                sim.start_coordinator();
            }
            Fault::LoseStore => {
                sim.lose_store();
                self.disasters.note_loss();
            }
            Fault::TakeBackup => self.backup = sim.store.clone(),
            Fault::RestoreBackup => {
                sim.restore(self.backup.clone());
                self.disasters.note_loss();
            }
            Fault::ChangeWrites => {
                let kinds = [Writes::Succeed, Writes::LackSpace, Writes::Fail];
                let writes = sim.rng.choice(kinds).unwrap();
                sim.world.writes = writes;
                self.note(&format!("  to {writes:?}"));
            }
            Fault::FollowAdvice => {
                for command in sim.follow_advice() {
                    self.note(&format!("  {command}"));
                }
            }
            Fault::ApplySameSpec => sim.apply().unwrap(),
            Fault::ChangeLabels => self.change_labels(),
            Fault::ChangeSettings => self.change_settings(),
            Fault::Upgrade => self.upgrade(),
            Fault::Consent => sim.consent(),
            Fault::RebootNode => self.ask_for(Operation::Reboot, index),
            Fault::RestartNode => self.ask_for(Operation::Restart, index),
            Fault::ToggleMaintenance => self.ask_for(Operation::Drain, index),
            Fault::RenewCertificates => {
                if let Err(declined) =
                    sim.operate(|planner, _, now| planner.renew_certificates(&[], now))
                {
                    self.note(&format!("  declined: {declined}"));
                }
            }
            Fault::ToggleAutomaticRenewal => {
                self.change_spec(|spec| {
                    spec.certificates.renew = match spec.certificates.renew {
                        Renew::Automatic => Renew::Manual,
                        Renew::Manual => Renew::Automatic,
                    };
                });
            }
            Fault::RemoveNode => self.begin_departure(index, Way::Removal),
            Fault::ResetNode => self.begin_departure(index, Way::Reset),
            Fault::FollowUpDeparture => self.follow_up_departure(),
            Fault::SaveSnapshot => self.save_snapshot(),
            Fault::ToggleSnapshotFailure => machine.broken = machine.broken.xor(Some("save-etcd")),
            Fault::RestoreCluster => self.restore_cluster(),
            Fault::DestroyServers => self.destroy_servers(),
            Fault::LoseQuorum => self.lose_quorum(index),
            Fault::AdvanceRotation | Fault::ReverseRotation => self.rotate(fault),
            Fault::ReplaceAgent => self.replace_agent(index),
            Fault::LetBackIn => self.let_back_in(index),
        }
    }

    pub(super) fn note_outage(&mut self, index: usize) {
        if self.sim.world.machines[index].role == Role::Server {
            self.last_outage = Some(self.sim.now);
        }
    }

    pub(super) fn rebuild(&mut self, index: usize) {
        let world = &mut self.sim.world;
        let machine = &mut world.machines[index];
        machine.rebuild();
        // What an operator has said of the old machine says nothing of the new one.
        world.removed.retain(|name| *name != machine.name);
        self.draw_image(index);
        self.disasters.note_loss();
        self.note_outage(index);
    }

    /// Returns whether the coordinator took the change. If not, the spec stays as it was.
    fn change_spec(&mut self, change: impl FnOnce(&mut Spec)) -> bool {
        let before = self.sim.spec.clone();
        change(&mut self.sim.spec);
        let Err(declined) = self.sim.apply() else {
            return true;
        };
        self.note(&format!("  declined: {declined}"));
        self.sim.spec = before;
        false
    }

    fn change_labels(&mut self) {
        let value = self.sim.rng.u8(..).to_string();
        self.change_spec(|spec| {
            let workers = spec.pools.get_mut(&"workers".parse().unwrap()).unwrap();
            workers
                .labels
                .insert("tier".parse().unwrap(), value.parse().unwrap());
        });
    }

    fn change_settings(&mut self) {
        let pods = self.sim.rng.i64(40..44);
        if self.change_spec(|spec| set_max_pods(spec, pods)) {
            self.max_pods = Some(pods);
            self.consider_consent();
        }
    }

    fn upgrade(&mut self) {
        let kubernetes = &self.sim.spec.kubernetes;
        let present = kubernetes.version.as_ref().unwrap().to_string();
        let mut releases = versions(kubernetes.distro).into_iter();
        releases.find(|release| *release == present);
        let Some(next) = releases.next() else { return };
        // The first snapshot must stay fit for a restore.
        if self.severity == Severity::Disastrous && present != versions(kubernetes.distro)[0] {
            return;
        }
        let next: Version = next.parse().unwrap();
        // A new store cannot refuse to skip a minor version, so that is the operator's own care.
        let world = &self.sim.world;
        let is_too_old = |server: &Machine| {
            world
                .distro
                .api_version(server)
                .parse::<Version>()
                .unwrap()
                .minor
                + 1
                < next.minor
        };
        if world
            .machines
            .iter()
            .filter(|it| it.is_confirmed_server())
            .any(is_too_old)
        {
            return;
        }
        if self.change_spec(|spec| spec.kubernetes.version = Some(next)) {
            self.consider_consent();
        }
    }

    /// An operator usually consents to a change at once.
    fn consider_consent(&mut self) {
        self.needs_consent = true;
        if self.sim.rng.u8(..4) > 0 {
            self.inject(Fault::Consent);
        }
    }
}

fn strikes_a_machine(fault: Fault) -> bool {
    matches!(
        fault,
        Fault::MendMachine
            | Fault::CrashAgent
            | Fault::CutPower
            | Fault::CutOff
            | Fault::DropConnection
            | Fault::RebuildMachine
            | Fault::ToggleLying
            | Fault::DeleteFiles
            | Fault::RemoveNode
            | Fault::ResetNode
            | Fault::RebootNode
            | Fault::RestartNode
            | Fault::ToggleMaintenance
            | Fault::ToggleSnapshotFailure
            | Fault::LoseQuorum
            | Fault::ReplaceAgent
            | Fault::LetBackIn
    )
}
