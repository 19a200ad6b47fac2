//! `muster certs`: the certificates of Kubernetes and etcd.

use console::Term;
use muster_proto::v1::{CancelRenewalsRequest, ListCertificatesRequest, RenewCertificatesRequest};

use super::args::{CertsCommand, Global, Output};
use super::remote;
use super::screen::status::Extent;
use super::screen::{Screen, certificates};
use crate::client::ClientError;

pub async fn certs(global: &Global, command: Option<CertsCommand>) -> anyhow::Result<()> {
    let Some(command) = command else {
        return list(global).await;
    };
    let mut coordinator = global.client()?.connect_with_notice().await?;
    let answer = match command {
        CertsCommand::Renew { nodes } => {
            let nodes = nodes.iter().map(ToString::to_string).collect();
            let request = RenewCertificatesRequest { nodes };
            coordinator.renew_certificates(request).await
        }
        CertsCommand::Cancel => coordinator.cancel_renewals(CancelRenewalsRequest {}).await,
    };
    remote::print_outcome(global, answer)
}

async fn list(global: &Global) -> anyhow::Result<()> {
    let mut coordinator = global.viewer()?.connect_with_notice().await?;
    let answer = coordinator.list_certificates(ListCertificatesRequest {});
    let list = answer.await.map_err(ClientError::from)?.into_inner();
    let extent = match global.output {
        Output::Wide => Extent::Everything,
        Output::Text | Output::Json => Extent::OneScreen,
    };
    let text = certificates::render(Screen::of(&Term::stdout()), &list, extent);
    global.answer(&list, &text)
}
