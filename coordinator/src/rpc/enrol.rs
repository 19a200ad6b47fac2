//! Enrolment: checks the request's cryptography, and leaves the decision to the planner.

use std::net::IpAddr;
use std::time::Duration;

use muster_core::planner::{Admission, Application, Issuer, Refusal};
use muster_proto::refusal::{self, Kind};
use muster_proto::token::Claims;
use muster_proto::v1::enrol_response::Outcome;
use muster_proto::v1::{EnrolRequest, Instance, NodeCertificate};
use muster_proto::{Identity, NodeName, PoolName, PoolToken, Secret};
use tonic::Status;

use super::NO_SPEC;
use super::agent::AgentService;
use crate::control::Keys;
use crate::pki::PublicKey;

/// How long a patient call is held. An operator's action ends the wait at once; this is for what
/// only time brings about.
const PATIENCE: Duration = Duration::from_secs(5);

/// What has become of a request that is not refused.
enum Decision {
    /// There is no planner to ask yet.
    NoSpec,
    /// The planner's reason, for people.
    Pending(String),
    Admitted(NodeCertificate),
}

/// A request whose key is proven and whose name is valid.
struct Enrolment<'a> {
    request: &'a EnrolRequest,
    key: PublicKey,
    name: NodeName,
    source: IpAddr,
}

/// Only a revoked key is told that it was removed, because its agent then never calls again.
pub fn status_of(refused: &Refusal) -> Status {
    let kind = match refused {
        Refusal::Retired(_) => Kind::Removed,
        _ => Kind::Denied,
    };
    refusal::status(kind, refused.to_string())
}

impl AgentService {
    pub async fn admit(&self, request: EnrolRequest, source: IpAddr) -> Result<Outcome, Status> {
        self.limit_calls_without_proof(&request)?;
        let key = PublicKey::proven_by(&request.certificate_request).ok_or_else(|| {
            let why = "the certificate request is malformed, or not signed by its own key";
            refusal::status(Kind::Malformed, why)
        })?;
        let name: NodeName = request
            .name
            .parse()
            .map_err(|bad| refusal::status(Kind::Malformed, format!("{bad}")))?;
        let enrolment = Enrolment {
            request: &request,
            key,
            name,
            source,
        };

        let mut keys = self.control.keys.clone();
        let current = keys.borrow_and_update().clone();
        let mut decision = self.decide(current.as_deref(), &enrolment).await?;
        if request.patient && !matches!(decision, Decision::Admitted(_)) {
            let _ = tokio::time::timeout(PATIENCE, keys.changed()).await;
            let current = keys.borrow().clone();
            decision = self.decide(current.as_deref(), &enrolment).await?;
        }
        Ok(match decision {
            Decision::NoSpec => Outcome::Pending(NO_SPEC.to_owned()),
            Decision::Pending(reason) => Outcome::Pending(reason),
            Decision::Admitted(certificate) => Outcome::Admitted(certificate),
        })
    }

    /// Keeps a flood of calls with neither a valid token nor a certificate from the control loop.
    fn limit_calls_without_proof(&self, request: &EnrolRequest) -> Result<(), Status> {
        let keys = self.control.keys.borrow().clone();
        if let Some(keys) = keys
            && let Err(why) = verify(&keys, request.token.as_ref())
            && keys.recognise(&request.previous_certificate).is_none()
            && !self.anonymous.allow_unverified_call()
        {
            return Err(refusal::status(Kind::Denied, why));
        }
        Ok(())
    }

    /// Decides once. A machine that comes before the spec is noted, so that the status shows it.
    async fn decide(
        &self,
        keys: Option<&Keys>,
        enrolment: &Enrolment<'_>,
    ) -> Result<Decision, Status> {
        let decision = match keys {
            Some(keys) => self.ask_planner(keys, enrolment).await?,
            None => Decision::NoSpec,
        };
        if matches!(decision, Decision::NoSpec) && self.anonymous.allow_unverified_call() {
            let name = enrolment.name.clone();
            let address = enrolment
                .request
                .address
                .parse()
                .unwrap_or(enrolment.source);
            self.control
                .tell(move |state| state.note_early(name, address))
                .await?;
        }
        Ok(decision)
    }

    async fn ask_planner(
        &self,
        keys: &Keys,
        enrolment: &Enrolment<'_>,
    ) -> Result<Decision, Status> {
        let (application, issuer) = enrolment.application(keys);
        let missing_proof = match (&application.token, &application.previous) {
            (Err(why), None) => Some(why.clone()),
            _ => None,
        };
        match self
            .control
            .change(move |state| state.enrol(application, issuer))
            .await?
        {
            Some(Ok(Admission::Admitted { pool, name })) => self
                .certify(keys, &enrolment.key, pool, name)
                .map(Decision::Admitted),
            Some(Ok(Admission::Pending(reason))) => Ok(Decision::Pending(reason.to_string())),
            Some(Err(refused)) => Err(status_of(&refused)),
            None => {
                // No spec will ever admit a machine without proof, so it is refused now.
                let Some(why) = missing_proof else {
                    return Ok(Decision::NoSpec);
                };
                let status = refusal::status(Kind::Denied, &why);
                let name = enrolment.name.clone();
                let source = enrolment.source;
                self.control
                    .tell(move |state| state.refuse(source, Some(name), &why))
                    .await?;
                Err(status)
            }
        }
    }

    pub fn certify(
        &self,
        keys: &Keys,
        key: &PublicKey,
        pool: PoolName,
        name: NodeName,
    ) -> Result<NodeCertificate, Status> {
        let identity = Identity::Node {
            pool,
            name: name.clone(),
        };
        let issued = key.for_signing().map_err(Into::into).and_then(|key| {
            keys.authority
                .issue(&key, &identity, self.certificate_lifetime)
        });
        let certificate = issued
            .map_err(|error| Status::internal(error.to_string()))?
            .to_vec();
        Ok(NodeCertificate {
            name: name.to_string(),
            certificate,
        })
    }
}

impl Enrolment<'_> {
    /// Also returns the issuer of the machine's earlier certificate.
    fn application(&self, keys: &Keys) -> (Application, Issuer) {
        let request = self.request;
        let previous = keys.recognise(&request.previous_certificate);
        let previous = previous.filter(|(peer, _)| peer.key == self.key);
        let issuer = previous.as_ref().map_or(Issuer::Trusted, |(_, it)| *it);
        let application = Application {
            key: self.key.id(),
            name: self.name.clone(),
            full_name: request.full_name.parse().ok(),
            machine_ids: Instance::plain_ids(&request.machine_ids),
            source: self.source,
            address: request.address.parse().ok(),
            token: verify(keys, request.token.as_ref()),
            previous: previous.and_then(|(peer, _)| match peer.identity {
                Identity::Node { pool, name } => Some((pool, name)),
                Identity::Owner | Identity::Operator(_) => None,
            }),
        };
        (application, issuer)
    }
}

fn verify(keys: &Keys, token: Option<&Secret>) -> Result<Claims, String> {
    let token = token.ok_or(
        "it has no pool token; save the output of `muster token POOL` in /etc/muster/token",
    )?;
    let token = token
        .expose()
        .parse::<PoolToken>()
        .map_err(|bad| bad.to_string())?;
    let secrets = &keys.secrets;
    if let Some(claims) = secrets
        .accepted_token_keys()
        .find_map(|key| token.verify(key))
    {
        return Ok(claims.clone());
    }
    let why = if secrets
        .all_token_keys()
        .any(|key| token.verify(key).is_some())
    {
        "the pool token was signed with a key that `muster rotate` has dropped; make a new one with `muster token POOL`"
    } else {
        "the pool token is wrong: it was changed, or not made from this cluster's secrets; make one with `muster token POOL`"
    };
    Err(why.to_owned())
}
