//! Whether an operator may make a call. Streams ask again before each message.

use std::net::IpAddr;
use std::sync::Arc;

use muster_proto::{Digest, Identity, NodeName, OperatorName};
use tokio::sync::watch;
use tonic::{Request, Status};

use super::listener::Caller;
use crate::control::{Action, Control, Stopped};
use crate::history::{Author, Kind};
use crate::operators::{Operators, Role};
use crate::pki::Peer;

#[derive(Clone)]
pub struct Access {
    peer: Arc<Peer>,
    address: IpAddr,
    /// The CA that has signed the caller's certificate.
    pub issuer: Option<Digest>,
    needed: Role,
    operators: watch::Receiver<Operators>,
}

impl Access {
    pub fn of<T>(control: &Control, request: &Request<T>, needed: Role) -> Result<Self, Status> {
        let caller = Caller::of(request)?;
        let access = Self {
            peer: caller.certified()?.clone(),
            address: caller.address,
            issuer: caller.issuer,
            needed,
            operators: control.operators.clone(),
        };
        access.check()?;
        Ok(access)
    }

    pub fn check(&self) -> Result<(), Status> {
        let refusal = match &self.peer.identity {
            Identity::Owner => return Ok(()),
            Identity::Node { name, .. } => {
                format!("this is an operator's call, and the certificate is that of node {name}")
            }
            Identity::Operator(name) => match self.role_of(name) {
                Some(role) if role >= self.needed => return Ok(()),
                Some(_) => format!("{name} is a viewer, and this needs an admin"),
                None => format!(
                    "this credential of {name} was revoked, or the coordinator was rebuilt since; ask an admin to run `muster operator add {name}`"
                ),
            },
        };
        Err(Status::permission_denied(refusal))
    }

    /// Returns `None` unless the store lists this operator with the caller's key.
    fn role_of(&self, name: &OperatorName) -> Option<Role> {
        let operators = self.operators.borrow();
        let listed = operators.get(name)?;
        listed.has_key(self.peer.key.id()).then_some(listed.role)
    }

    /// Returns when the credential is revoked.
    pub async fn revoked(mut self) -> Status {
        loop {
            if let Err(refusal) = self.check() {
                return refusal;
            }
            if self.operators.changed().await.is_err() {
                return Stopped.into();
            }
        }
    }

    pub fn name(&self) -> String {
        match &self.peer.identity {
            Identity::Operator(name) => name.to_string(),
            Identity::Owner | Identity::Node { .. } => "owner".to_owned(),
        }
    }

    pub fn author(&self) -> Author {
        Author::Operator(self.name(), self.address)
    }

    /// Describes something that this operator does, for the audit trail.
    pub fn action(&self, kind: Kind, node: Option<NodeName>) -> Action {
        Action {
            author: self.author(),
            kind,
            node,
        }
    }
}
