// The parts of the coordinator's JSON that the page reads. See proto/muster/v1.

type Phase = "pending" | "waiting" | "applying" | "configured" | "ready" | "failed" | "removing";

interface NodeStatus {
  name: string; pool: string; address: string; online: boolean; phase: Phase; done: boolean; cause: string;
  summary: string; step: string; since_ms: number; version: string; agent_version: string;
}
interface PoolStatus { name: string; roles: string[]; expected: number; ready: number }
interface Problem { phase: Phase; cause: string; summary: string; command: string; count: number; nodes: string[]; consequence: boolean }
interface RefusedMachine { name: string; address: string; reason: string }
interface SnapshotStatus { every_seconds: number; count: number; last: string; last_ms: number; saving_on: string; failure: string; copy_failure: string }
interface Certificate { node: string; name: string; kind: string; ends_ms: number; renewal_ms: number }
interface Status {
  cluster: { name: string; phase: Phase; reason: string; distro: string; version: string; endpoint: string; floating_address: string; floating_holders: string[]; generation: number; snapshots: SnapshotStatus | null };
  pools: PoolStatus[]; nodes: NodeStatus[]; problems: Problem[]; refused: RefusedMachine[]; now_ms: number;
  certificates: Certificate[];
}

interface LogLine { at_ms: number; step: string; text: string }
interface Explanation {
  node: NodeStatus | null; chain: string[]; root: string; services: { service: string; lines: string[] }[];
  services_missing: string; command: string; namesakes: NodeStatus[]; refused: RefusedMachine[]; now_ms: number;
}

interface Timeline { node: string; spans: { at_ms: number; phase: Phase; label: string }[]; done_ms: number }
interface Overview {
  balancers: { node: string; online: boolean; backends: { node: string; address: string; serving: boolean | null }[] }[];
  fabrics: { node: string; lack: string; ports: { name: string; rate_gbps: number; fault: string }[] }[];
  fabric_count: number; timelines: Timeline[]; timeline_count: number; now_ms: number;
  spent: { phase: Phase; label: string; nodes: number; mean_ms: number; longest_ms: number }[];
}
interface AuditEvent { at_ms: number; actor: string; address: string; kind: string; node: string; text: string }
