//! `muster demo`: a real coordinator and six real agents on loopback, each under a `--root` folder.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use console::Term;
use muster_proto::v1::Phase;
use muster_proto::{CoordinatorAddress, Host};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::args::{DEFAULT_SECRETS, TokenScope};
use super::progress::Progress;
use super::screen::Screen;
use super::screen::status::{self, Extent};
use super::wait::Waiter;
use super::{apply, offline, print};
use crate::client::Client;
use crate::secrets::Secrets;
use crate::serve::{Coordinator, Credentials};
use crate::web::Page;

const SPEC: &str = include_str!("../../../examples/crusoe-rke2/cluster.yaml");
/// Name, pool, and the last byte of a loopback address.
const MACHINES: [(&str, &str, u8); 6] = [
    ("lb", "lb", 10),
    ("head-0", "heads", 20),
    ("head-1", "heads", 21),
    ("head-2", "heads", 22),
    ("gpu-0", "gpu", 30),
    ("gpu-1", "gpu", 31),
];
const TIME_LIMIT: Duration = Duration::from_secs(60);

const INTRODUCTION: &str = "\
A real coordinator and six real agents run on this machine, on loopback addresses and under --root folders.
No Kubernetes is started, and the InfiniBand devices and GPUs are simulated.

";

pub async fn demo(dir: Option<PathBuf>, keep: bool) -> anyhow::Result<()> {
    // These are caught before any agent starts, so that none is left behind.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let dir = prepare(dir)?;
    print(INTRODUCTION)?;
    let secrets = Secrets::generate()?;
    let coordinator = Coordinator::open(
        (Ipv4Addr::LOCALHOST, 0).into(),
        &dir.join("coordinator"),
        Credentials::Secrets(secrets.clone()),
    )?;
    let address = CoordinatorAddress {
        host: Host::Ip(Ipv4Addr::LOCALHOST.into()),
        port: coordinator.address()?.port(),
    };
    let mut agents = Vec::new();
    for machine in MACHINES {
        agents.push(boot(&dir, machine, &secrets, &address)?);
    }
    let tour = async {
        show_formation(&dir, &secrets, &address).await?;
        if keep {
            serve_page(&dir, &secrets, &address).await?;
        }
        Ok(())
    };
    let ended = tokio::select! {
        ended = coordinator.run() => ended,
        toured = tour => toured,
        () = stop => if keep { Ok(()) } else { Err(anyhow!("interrupted")) },
    };
    for agent in &mut agents {
        agent.kill().await?;
    }
    ended?;
    print("\nEverything has stopped again.\n")
}

/// Applies the spec, waits for the verdict, and prints it.
async fn show_formation(
    dir: &Path,
    secrets: &Secrets,
    address: &CoordinatorAddress,
) -> anyhow::Result<()> {
    let mut waiter = Waiter::default();
    tokio::time::timeout(TIME_LIMIT, form(secrets, address.clone(), &mut waiter))
        .await
        .unwrap_or(Ok(()))?;
    let status = waiter.latest.unwrap_or_default();
    print(&status::render(
        Screen::of(&Term::stdout()),
        &status,
        Extent::OneScreen,
    ))?;
    let dir = dir.display();
    ensure!(
        status
            .cluster
            .is_some_and(|cluster| cluster.phase() == Phase::Configured),
        "the nodes were not configured; their logs are in {dir}"
    );
    print(&format!(
        "\nWhat each node received is under {dir}:\n  \
         lb/etc/haproxy/haproxy.cfg              the three heads as backends\n  \
         head-0/etc/rancher/rke2/config.yaml.d/  the founder: the server token, and no server to join\n  \
         head-1/etc/rancher/rke2/config.yaml.d/  joins through the load balancer\n  \
         gpu-0/etc/rancher/rke2/config.yaml.d/   a different token, which joins workers only\n  \
         gpu-0/etc/nccl.conf                     its eight InfiniBand ports, and not its Ethernet one\n"
    ))
}

/// Serves the page for as long as the demo runs, and says how to reach the fleet with commands.
async fn serve_page(
    dir: &Path,
    secrets: &Secrets,
    address: &CoordinatorAddress,
) -> anyhow::Result<()> {
    offline::create(
        &dir.join(DEFAULT_SECRETS),
        secrets.to_text()?.expose(),
        0o600,
    )?;
    let page = Page::listen(0)
        .await
        .context("cannot listen for the page")?;
    print(&format!(
        "\nThe fleet keeps running until Ctrl-C. Its page is at\n  {}\n\
         Commands work too, in {}:\n  \
         muster --coordinator {address} status\n",
        page.url()?,
        dir.display()
    ))?;
    Ok(page
        .serve(Client::new(vec![address.clone()], secrets)?)
        .await?)
}

fn prepare(dir: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    let Some(dir) = dir else {
        return Ok(tempfile::Builder::new()
            .prefix("muster-demo-")
            .tempdir()?
            .keep());
    };
    std::fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    ensure!(
        dir.read_dir()?.next().is_none(),
        "{} is not empty; name a new folder",
        dir.display()
    );
    Ok(dir)
}

async fn form(
    secrets: &Secrets,
    address: CoordinatorAddress,
    waiter: &mut Waiter,
) -> anyhow::Result<()> {
    let client = Client::new(vec![address], secrets)?;
    // Under --root nothing can be installed or started.
    let overrides = ["kubernetes.start=false", "kubernetes.prepare=false"].map(str::parse);
    let overrides: Result<Vec<_>, _> = overrides.into_iter().collect();
    let spec = muster_core::check(
        "the demo's spec",
        SPEC,
        &overrides.map_err(anyhow::Error::msg)?,
    )?;
    apply::send(
        &client,
        &apply::first_request(&spec, &client)?,
        TIME_LIMIT,
        &mut Progress::new(),
    )
    .await?;
    Ok(waiter
        .until_verdict(&client, &mut Progress::quiet())
        .await?)
}

fn boot(
    dir: &Path,
    (name, pool, host): (&str, &str, u8),
    secrets: &Secrets,
    coordinator: &CoordinatorAddress,
) -> anyhow::Result<Child> {
    let root = dir.join(name);
    std::fs::create_dir_all(root.join("etc/muster"))?;
    let token = offline::sign(
        secrets,
        pool.parse()?,
        TokenScope {
            generation: 1,
            expires: None,
            node: None,
        },
    )?;
    offline::create(
        &root.join("etc/muster/token"),
        token.to_secret().expose(),
        0o600,
    )?;
    if pool == "gpu" {
        simulate_hardware(&root)?;
    }
    let beside = std::env::current_exe()?.with_file_name("muster-agent");
    Command::new(if beside.exists() {
        beside
    } else {
        "muster-agent".into()
    })
    .args([
        "run",
        "--name",
        name,
        "--address",
        &format!("127.0.0.{host}"),
        "--coordinator",
        &coordinator.to_string(),
        "--root",
    ])
    .arg(&root)
    .stdin(Stdio::null())
    .stderr(std::fs::File::create(dir.join(format!("{name}.log")))?)
    .kill_on_drop(true)
    .spawn()
    .context("cannot start muster-agent; put it beside muster or on the PATH")
}

/// The sysfs of an eight-GPU machine: one Ethernet adapter and eight InfiniBand ones.
fn simulate_hardware(root: &Path) -> std::io::Result<()> {
    let put = |dir: String, values: &[(&str, &str)]| {
        let dir = root.join(dir);
        std::fs::create_dir_all(&dir)?;
        values
            .iter()
            .try_for_each(|(name, value)| std::fs::write(dir.join(name), format!("{value}\n")))
    };
    for index in 0..=8 {
        let link_layer = if index == 0 { "Ethernet" } else { "InfiniBand" };
        let port = [
            ("link_layer", link_layer),
            ("state", "4: ACTIVE"),
            ("phys_state", "5: LinkUp"),
            ("rate", "400 Gb/sec (4X NDR)"),
        ];
        put(format!("sys/class/infiniband/mlx5_{index}/ports/1"), &port)?;
    }
    (1..=8).try_for_each(|bus| {
        put(
            format!("sys/bus/pci/devices/0000:0{bus}:00.0"),
            &[("vendor", "0x10de"), ("class", "0x030200")],
        )
    })
}
