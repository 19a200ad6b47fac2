//! The calls of `muster rotate`.

use std::sync::Arc;

use muster_proto::v1::{RotateRequest, Rotation};
use tonic::Status;

use super::access::Access;
use super::{NO_SPEC, invalid};
use crate::control::{Control, Keys};
use crate::history::Kind;
use crate::secrets::Secrets;

pub async fn rotate(
    control: &Control,
    access: &Access,
    request: RotateRequest,
) -> Result<Rotation, Status> {
    let secrets = Secrets::parse(request.secrets.unwrap_or_default().expose())
        .map_err(|error| invalid(format_args!("the secrets file {error}")))?;
    let next = Arc::new(Keys::new(secrets).map_err(invalid)?);
    let lock_out = request.lock_out.iter().map(|name| name.parse());
    let lock_out = lock_out.collect::<Result<_, _>>().map_err(invalid)?;
    let rotated = control.act(access.action(Kind::Rotate, None), move |state| {
        let text = state.rotate(next, &lock_out);
        let text = text.map_err(|error| Status::failed_precondition(error.to_string()))?;
        Ok(((), text))
    });
    rotated.await?;
    get(control).await
}

pub async fn get(control: &Control) -> Result<Rotation, Status> {
    let read = control.read(|state| {
        let keys = state.latest_keys()?;
        Some((state.rotation(&keys)?, keys))
    });
    let (rotation, keys) = read
        .await?
        .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
    Ok(Rotation {
        secrets_sha256: keys.secrets.digest().map_err(invalid)?.to_string(),
        ..rotation
    })
}
