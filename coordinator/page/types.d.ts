// The parts of the coordinator's JSON that the page reads. See proto/muster/v1.

/** What an element may be given. Empty and false ones are left out. */
type Child = Node | string | false | null | undefined;

type Phase = "pending" | "waiting" | "applying" | "configured" | "ready" | "failed" | "removing";

interface NodeStatus {
  name: string; pool: string; address: string; online: boolean; phase: Phase; done: boolean; cause: string;
  reason: string; summary: string; step: string; since_ms: number; version: string; agent_version: string;
  hardware_faults: { kind: string; device: string; text: string }[];
}
interface PoolStatus { name: string; roles: string[]; expected: number; ready: number }
interface Problem { phase: Phase; cause: string; summary: string; command: string; count: number; nodes: string[]; consequence: boolean }
interface RefusedMachine { name: string; address: string; reason: string }
interface SnapshotStatus { every_seconds: number; count: number; last: string; last_ms: number; saving_on: string; failure: string; copy_failure: string }
interface Certificate { node: string; name: string; kind: string; ends_ms: number; renewal_ms: number }
interface RolloutPool { pool: string; total: number; active: string[]; queued: number; held: number; failed: string[]; paused: boolean }
interface Status {
  cluster: { name: string; phase: Phase; reason: string; distro: string; version: string; endpoint: string; floating_address: string; floating_holders: string[]; generation: number; snapshots: SnapshotStatus | null };
  pools: PoolStatus[]; nodes: NodeStatus[]; problems: Problem[]; refused: RefusedMachine[]; now_ms: number;
  certificates: Certificate[]; rollout: { pools: RolloutPool[] } | null;
}

interface LogLine { at_ms: number; step: string; text: string }
interface Explanation {
  node: NodeStatus | null; chain: string[]; root: string; output: LogLine[]; services: { service: string; lines: string[] }[];
  services_missing: string; command: string; namesakes: NodeStatus[]; refused: RefusedMachine[]; now_ms: number;
}

interface Timeline { node: string; spans: { at_ms: number; phase: Phase; label: string }[]; done_ms: number }
interface Backend { node: string; address: string; serving: boolean | null; not_started: boolean }
interface NodeFabric { node: string; lack: string; expected: number; ports: { name: string; rate_gbps: number; fault: string }[] }
interface PortResult { name: string; rail: number; verdict: string; sent_gbps: number | null; received_gbps: number | null; rail_median_gbps: number; detail: string }
interface NodeFabricResult { node: string; pool: string; ports: PortResult[] }
interface Facts {
  hostname: string; fqdn: string; architecture: string; link_address: string; sandboxed: boolean; gpus: number;
  addresses: { interface: string; address: string }[];
  os: { id: string; version: string; init: string } | null;
  instance: { cloud: string; id: string; region: string; zone: string; dmi_vendor: string; dmi_product: string; dmi_serial: string; dmi_uuid: string } | null;
}
interface Overview {
  balancers: { node: string; online: boolean; backends: Backend[] }[];
  fabrics: NodeFabric[]; facts: Facts | null; certificates: Certificate[];
  fabric_results: NodeFabricResult[]; fabric_result_count: number;
  fabric_count: number; timelines: Timeline[]; timeline_count: number; now_ms: number;
  spent: { phase: Phase; label: string; nodes: number; mean_ms: number; longest_ms: number }[];
}
interface AuditEvent { at_ms: number; actor: string; address: string; kind: string; node: string; text: string }

// The answers of `muster ui`. See coordinator/src/web/api.rs.

interface StatusAnswer { serial: number; status: Status | null; confirmation: { age_ms: number; now_ms: number } | null; trouble: string }
interface OverviewAnswer { overview: Overview; events: AuditEvent[] }
interface NodeAnswer { explanation: Explanation | null; overview: Overview | null; events: AuditEvent[]; log: LogLine[]; gaps: string[] }
