//! The scripts that run on nodes. Each is run in a temporary folder that stands for the machine,
//! where every program that could change a real one is missing or a stand-in.

mod agent_launcher;
mod agent_trial;
mod balancers;
mod certificates;
mod checks;
mod diagnosis;
mod hardware;
mod host;
mod kubeadm;
mod kubeadm_kubelet;
mod kubeadm_restore;
mod kubeadm_snapshot;
mod kubectl;
mod rancher;
mod rancher_etcd;

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_tests::programs::{Ran, repository};

const SUCCEEDS: &str = "#!/bin/sh\n";
const FAILS: &str = "#!/bin/sh\nexit 1\n";
/// Succeeds, and adds its name and arguments to the file `calls`.
const RECORDS: &str = "#!/bin/sh\necho \"${0##*/} $*\" >>calls\n";

/// The only real programs that a script finds.
const TOOLS: &str = "awk base64 basename cat chmod cp cut date grep head ln ls mkdir mktemp mv readlink rm \
                     sed seq sha256sum sort tail tee touch tr uname wc xargs";
/// Paths under these are moved into the temporary folder.
const SYSTEM_FOLDERS: [&str; 8] = [
    "/etc/",
    "/lib/",
    "/opt/muster-agent",
    "/proc/",
    "/run/",
    "/sys/",
    "/usr/",
    "/var/",
];
/// Runs before each script. `kill` is built into the shell, so no stand-in on the PATH would hide it.
const PRELUDE: &str = "kill() { stand-in-kill \"$@\"; }; sleep() { :; }; sync() { :; }\n";

fn scripts() -> PathBuf {
    repository().join("coordinator/core/scripts")
}

struct Folder(tempfile::TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for name in ["tools", "tmp", "run"] {
            std::fs::create_dir(folder.path(name)).unwrap();
        }
        for tool in TOOLS.split_whitespace() {
            let mut places = ["/usr/bin", "/bin"]
                .iter()
                .map(|dir| Path::new(dir).join(tool));
            let real = places.find(|path| path.exists()).unwrap();
            symlink(real, folder.path("tools").join(tool)).unwrap();
        }
        for (name, content) in files {
            folder.write(name, content);
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file that can be run.
    fn write(&self, name: &str, content: &str) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let content = self.moved_inside(content);
        if content.starts_with("#!") {
            // A child that another test forks meanwhile would keep this process's handle open, and
            // the kernel runs no file that is open for writing.
            let mut writer = Command::new("sh");
            Ran::of(
                writer
                    .args(["-c", r#"printf %s "$1" >"$0""#])
                    .arg(&path)
                    .arg(content),
            )
            .ok();
        } else {
            std::fs::write(&path, content).unwrap();
        }
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }

    /// Puts this folder before each absolute path under one of the [`SYSTEM_FOLDERS`].
    fn moved_inside(&self, text: &str) -> String {
        let mut moved = String::new();
        for (index, character) in text.char_indices() {
            // In `$prefix/lib/` and `"$prefix"/lib/`, the path has begun earlier.
            let before = text[..index].strip_suffix('"').unwrap_or(&text[..index]);
            let begins_path = !before.ends_with(|c: char| c.is_alphanumeric());
            if begins_path
                && SYSTEM_FOLDERS
                    .iter()
                    .any(|top| text[index..].starts_with(top))
            {
                moved += self.0.path().to_str().unwrap();
            }
            moved.push(character);
        }
        moved
    }

    fn as_on_a_node(&self, text: &str) -> String {
        text.replace(self.0.path().to_str().unwrap(), "")
    }

    fn run(&self, script: &str, arguments: &[&str]) -> Ran {
        self.run_with(script, arguments, &[])
    }

    /// The folder's `bin` is first on the PATH.
    fn run_with(&self, script: &str, arguments: &[&str], variables: &[(&str, &str)]) -> Ran {
        let text = std::fs::read_to_string(scripts().join(script)).unwrap();
        let mut command = Command::new("/bin/sh");
        command.args([
            "-c",
            &format!("{PRELUDE}{}", self.moved_inside(&text)),
            script,
        ]);
        command.args(arguments.iter().map(|argument| self.moved_inside(argument)));
        command
            .current_dir(self.0.path())
            .envs(variables.iter().copied());
        command.env(
            "PATH",
            std::env::join_paths(["bin", "tools"].map(|it| self.path(it))).unwrap(),
        );
        command.env("TMPDIR", self.path("tmp"));
        let Ran {
            code,
            stdout,
            stderr,
        } = Ran::of(&mut command);
        Ran {
            code,
            stdout: self.as_on_a_node(&stdout),
            stderr: self.as_on_a_node(&stderr),
        }
    }

    /// It is empty if there is no such file.
    fn read(&self, name: &str) -> String {
        self.as_on_a_node(&std::fs::read_to_string(self.path(name)).unwrap_or_default())
    }

    /// Each file of a subfolder, as NAME=CONTENT.
    fn listing(&self, name: &str) -> Vec<String> {
        let mut listing = Vec::new();
        for entry in self.path(name).read_dir().unwrap() {
            let file = entry.unwrap().file_name().into_string().unwrap();
            listing.push(format!("{file}={}", self.read(&format!("{name}/{file}"))));
        }
        listing.sort();
        listing
    }

    /// Adds a process to the folder's `proc`.
    fn add_process(&self, id: u32, parent: u32, argv: &[&str]) {
        self.write(&format!("proc/{id}/comm"), &format!("{}\n", argv[0]));
        self.write(&format!("proc/{id}/cmdline"), &(argv.join("\0") + "\0"));
        self.write(&format!("proc/{id}/status"), &format!("PPid:\t{parent}\n"));
    }
}

#[test]
fn every_script_has_a_test() {
    let mut tests = String::new();
    for entry in repository()
        .join("tests/e2e/node_scripts")
        .read_dir()
        .unwrap()
    {
        tests += &std::fs::read_to_string(entry.unwrap().path()).unwrap();
    }
    for entry in scripts().read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".sh") {
            assert!(
                tests.contains(&format!("\"{name}\"")),
                "no test runs {name}"
            );
        }
    }
}
