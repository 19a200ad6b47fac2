//! Has the cluster sign a short-lived certificate for one person.

use std::time::Duration;

use muster_core::model::{Person, SigningRequest};
use muster_proto::v1::{IssueKubeconfigRequest, KubeconfigResponse};
use tonic::Status;

use super::access::Access;
use super::{NO_SPEC, invalid};
use crate::control::{Control, Stopped};
use crate::history::Kind;
use crate::pki::kubernetes;

/// Far more than a key and the longest subject take.
const MAX_REQUEST_BYTES: usize = 16 << 10;

pub async fn issue(
    control: &Control,
    access: &Access,
    request: IssueKubeconfigRequest,
) -> Result<KubeconfigResponse, Status> {
    let pkcs10 = request.certificate_request;
    if pkcs10.len() > MAX_REQUEST_BYTES {
        return Err(invalid("the certificate request is too large"));
    }
    let (user, groups) = kubernetes::subject_of(&pkcs10)
        .ok_or_else(|| invalid("the certificate request is malformed"))?;
    let ttl = Duration::from_secs(request.ttl_seconds);
    let person = Person::new(user, groups, ttl).map_err(invalid)?;
    let text = audit_text(&person);

    // The event comes first, since the certificate is signed even if the caller hangs up.
    let asked = control.act(access.action(Kind::Kubeconfig, None), move |state| {
        let answer = state
            .issue_kubeconfig(SigningRequest { person, pkcs10 })
            .ok_or_else(|| Status::failed_precondition(NO_SPEC))?
            .map_err(|declined| Status::failed_precondition(declined.to_string()))?;
        Ok((answer, text))
    });
    let answer = asked.await?.await.map_err(|_| Stopped)?;
    let kubeconfig =
        answer.map_err(|declined| Status::failed_precondition(declined.to_string()))?;
    Ok(KubeconfigResponse {
        kubeconfig: Some(kubeconfig),
    })
}

fn audit_text(person: &Person) -> String {
    let groups = match person.groups() {
        [] => "no group".to_owned(),
        [only] => format!("the group {only}"),
        several => format!("the groups {}", several.join(", ")),
    };
    format!(
        "asked for a kubeconfig that lasts {}, for the user {} in {groups}",
        humantime::format_duration(person.ttl()),
        person.user()
    )
}
