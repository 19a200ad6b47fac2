//! Adds, revokes and lists operators.

use clap::ValueEnum;
use muster_proto::v1::{
    AddOperatorRequest, AddOperatorResponse, OperatorEntry, OperatorList, Outcome,
};
use muster_proto::{Identity, OperatorName};
use tonic::Status;

use super::access::Access;
use super::{NO_SPEC, invalid};
use crate::control::Control;
use crate::history::Kind;
use crate::operators::{ReplacedCredential, Role, Teammate};
use crate::pki::{OPERATOR_CERTIFICATE_LIFETIME, PublicKey};

pub async fn add(
    control: &Control,
    access: &Access,
    request: AddOperatorRequest,
) -> Result<AddOperatorResponse, Status> {
    let name: OperatorName = request.name.parse().map_err(invalid)?;
    let role = Role::from_str(&request.role, false)
        .map_err(|_| invalid("the role must be admin or viewer"))?;
    let key = PublicKey::proven_by(&request.certificate_request)
        .ok_or_else(|| invalid("the certificate request is malformed"))?;
    let keys = control
        .keys
        .borrow()
        .clone()
        .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
    let ca = keys.authority.fingerprint();
    // A thief of the old keys must not get a credential that outlasts the rotation.
    if ca != keys.old_ca && access.issuer != Some(ca) {
        return Err(Status::permission_denied(
            "the CA is being rotated, and an old credential cannot make a new one; use the present secrets file",
        ));
    }
    let identity = Identity::Operator(name.clone());
    let certificate = keys.authority.issue(
        &key.for_signing().map_err(invalid)?,
        &identity,
        OPERATOR_CERTIFICATE_LIFETIME,
    );
    let certificate = certificate
        .map_err(|error| Status::internal(error.to_string()))?
        .to_vec();

    let first_ca = keys.first_ca;
    let old_ca = keys.old_ca;
    let mut teammate = Teammate {
        key: key.id(),
        role,
        added_by: access.name(),
        added: control.clock.now(),
        ca: Some(ca),
        replaced: None,
    };
    let added = control.act(access.action(Kind::Operator, None), move |state| {
        let text = format!("added {name} as {role}");
        match state.edit_operators(|operators| operators.get(&name).cloned()) {
            // The call has been repeated.
            Some(listed) if listed.key == teammate.key => return Ok(((), text)),
            Some(listed) if listed.has_credential_of(ca, first_ca) => {
                return Err(Status::already_exists(format!(
                    "{name} is an operator already; to replace that credential, run `muster operator revoke {name}` first"
                )));
            }
            Some(listed) => {
                let latest = ReplacedCredential {
                    key: listed.key,
                    ca: listed.ca.unwrap_or(first_ca),
                };
                // After a rotation that was undone, it is the earlier one that still works.
                let mut credentials = listed.replaced.into_iter().chain([latest]);
                teammate.replaced = credentials.find(|it| it.ca == old_ca);
            }
            None => {}
        }
        state.edit_operators(|operators| operators.insert(name, teammate));
        Ok(((), text))
    });
    added.await?;
    Ok(AddOperatorResponse {
        certificate,
        ca: keys.authority.certificate().to_vec(),
    })
}

pub async fn revoke(control: &Control, access: &Access, name: &str) -> Result<Outcome, Status> {
    let name: OperatorName = name.parse().map_err(invalid)?;
    let listed = name.clone();
    let revoked = control.act(access.action(Kind::Operator, None), move |state| {
        let Some(teammate) = state.edit_operators(|operators| operators.remove(&listed)) else {
            return Err(Status::not_found(format!(
                "there is no operator {listed}; `muster operator list` shows them"
            )));
        };
        Ok((teammate, format!("revoked {listed}")))
    });
    let warning = match revoked.await?.role {
        Role::Admin => {
            "; a kubeconfig that they fetched still works, and operators that they added stay"
        }
        Role::Viewer => "",
    };
    Ok(Outcome {
        message: format!("{name} is revoked{warning}"),
    })
}

pub fn list(control: &Control) -> OperatorList {
    let entry = |(name, teammate): (&OperatorName, &Teammate)| OperatorEntry {
        name: name.to_string(),
        role: teammate.role.to_string(),
        added_by: teammate.added_by.clone(),
        added_ms: teammate.added.0,
    };
    OperatorList {
        operators: control.operators.borrow().iter().map(entry).collect(),
    }
}
