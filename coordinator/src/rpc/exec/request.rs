//! Checks a request of `muster exec`, and finds the nodes that it is for.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_proto::v1::ExecRequest;
use muster_proto::{NodeName, PoolName, capability};
use tonic::Status;

use crate::control::{ExecChannel, NO_SPEC, State};
use crate::rpc::invalid;

/// The events record the whole command line.
const MAX_COMMAND_BYTES: usize = 16 << 10;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MAX_CONCURRENCY: usize = 1000;

pub const TURNED_OFF: &str = "the spec has `exec: false`, which turns `muster exec` off";

pub struct Request {
    pub selection: Selection,
    pub argv: Vec<String>,
    pub timeout_ms: u64,
    pub concurrency: usize,
}

#[derive(Clone)]
pub enum Selection {
    Nodes(BTreeSet<NodeName>),
    Pool(PoolName),
    All,
}

pub struct Target {
    pub name: NodeName,
    /// The stream that the node had when the request came, or why it cannot run the command. A node
    /// that connects later, or another machine that takes its name, is therefore left alone.
    pub channel: Result<ExecChannel, &'static str>,
}

impl Request {
    pub fn check(request: ExecRequest) -> Result<Self, Status> {
        let selection = Selection::of(&request)?;
        let argv = request.argv;
        if argv.first().is_none_or(String::is_empty) {
            return Err(invalid("name the program to run, after --"));
        }
        if argv.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES {
            return Err(invalid(format_args!(
                "the command is longer than {} KiB; put a long script on the nodes with `host.files`, and run that",
                MAX_COMMAND_BYTES >> 10
            )));
        }
        if request.timeout_ms == 0 || Duration::from_millis(request.timeout_ms) > MAX_TIMEOUT {
            return Err(invalid("--timeout must be between 1ms and 24h"));
        }
        let concurrency = request.concurrency as usize;
        if !(1..=MAX_CONCURRENCY).contains(&concurrency) {
            return Err(invalid(format_args!(
                "--concurrency must be between 1 and {MAX_CONCURRENCY}"
            )));
        }
        Ok(Self {
            selection,
            argv,
            timeout_ms: request.timeout_ms,
            concurrency,
        })
    }
}

impl Selection {
    fn of(request: &ExecRequest) -> Result<Self, Status> {
        match (request.nodes.as_slice(), request.pool.as_str(), request.all) {
            ([], "", true) => Ok(Self::All),
            ([], pool, false) if !pool.is_empty() => pool.parse().map(Self::Pool).map_err(invalid),
            (names @ [_, ..], "", false) => {
                let names = names.iter().map(|name| name.parse().map_err(invalid));
                names.collect::<Result<_, _>>().map(Self::Nodes)
            }
            _ => Err(invalid("give either the nodes' names, or --pool, or --all")),
        }
    }

    /// Fails as a whole if any name is wrong, so that a slip of the finger runs nothing.
    pub fn targets(&self, state: &State) -> Result<Vec<Target>, Status> {
        let planner = state
            .planner()
            .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
        if !planner.allows_exec() {
            return Err(Status::failed_precondition(TURNED_OFF));
        }
        let selected = planner.enrolled().filter(|(name, pool)| match self {
            Self::Nodes(names) => names.contains(*name),
            Self::Pool(wanted) => wanted == *pool,
            Self::All => true,
        });
        let found = BTreeSet::from_iter(selected.map(|(name, _)| name));
        let lacking = match self {
            Self::Nodes(names) => {
                let unknown = names.iter().find(|name| !found.contains(name));
                unknown.map(|name| format!("there is no enrolled node {name}"))
            }
            _ if !found.is_empty() => None,
            Self::Pool(pool) if planner.has_pool(pool) => Some(format!("pool {pool} has no nodes")),
            Self::Pool(pool) => Some(format!("there is no pool {pool}")),
            Self::All => Some("no node has enrolled".to_owned()),
        };
        if let Some(lacking) = lacking {
            return Err(Status::not_found(format!(
                "{lacking}, so nothing was run; `muster status` lists the pools and their nodes"
            )));
        }
        let target = |name: &NodeName| Target {
            name: name.clone(),
            channel: match state.exec_channel(name) {
                None => Err("its agent is not connected"),
                Some(_) if planner.agent_lacks(name, capability::EXEC) => {
                    Err("its agent is too old for `muster exec`; upgrade muster-agent there")
                }
                Some(channel) => Ok(channel),
            },
        };
        Ok(found.into_iter().map(target).collect())
    }
}
