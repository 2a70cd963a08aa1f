//! Listens to the agents while the program runs.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ferry_check_wire::{AGENT_FILE, AGENT_VARIABLE, Message, SOCKET_VARIABLE, decode, encode};
use tempfile::TempDir;

use crate::findings::{Collector, Findings};

/// A socket's path must fit in 108 bytes.
const LONGEST_FOLDER: usize = 70;
/// For a process that is stopped half-way through a message.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The dynamic loader splits `LD_PRELOAD` at these.
const SEPARATORS: [char; 2] = [' ', ':'];
/// Open MPI 4 and 5 let one rank copy straight from another's memory, which no page protection of that rank sees.
const MPI_SETTINGS: [(&str, &str); 2] =
    [("OMPI_MCA_btl_vader_single_copy_mechanism", "none"), ("OMPI_MCA_smsc", "^cma,knem,xpmem")];

pub struct Session {
    /// Only this user can enter it.
    folder: TempDir,
    /// The listening socket, as a type that can be shut down.
    socket: UnixStream,
    listener: JoinHandle<Collector>,
}

impl Session {
    pub fn start() -> Result<Self> {
        let is_usable = |it: &PathBuf| it.is_absolute() && it.as_os_str().len() <= LONGEST_FOLDER && can_preload(it);
        let parent = Some(std::env::temp_dir()).filter(is_usable).unwrap_or_else(|| "/tmp".into());
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix("ferry-check-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let folder =
            folder.tempdir_in(&parent).with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        let listener = UnixListener::bind(socket_in(&folder)).context("cannot listen for findings")?;
        let socket = OwnedFd::from(listener.try_clone()?).into();
        Ok(Self { folder, socket, listener: std::thread::spawn(move || listen(&listener)) })
    }

    /// Makes `command`, and all that it starts, report to this session.
    pub fn instrument(&self, command: &mut Command, agent: &Path) -> Result<()> {
        let mut agent = agent.to_owned();
        if !can_preload(&agent) {
            let link = self.folder.path().join(AGENT_FILE);
            std::os::unix::fs::symlink(&agent, &link).with_context(|| format!("cannot make {}", link.display()))?;
            agent = link;
        }
        let own = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD").map(|(_, value)| value.map(Into::into));
        let mut preloads = agent.as_os_str().to_owned();
        if let Some(others) = own.unwrap_or_else(|| std::env::var_os("LD_PRELOAD")) {
            preloads.extend([":".as_ref(), others.as_os_str()]);
        }
        command.env("LD_PRELOAD", preloads).env(AGENT_VARIABLE, agent).env(SOCKET_VARIABLE, socket_in(&self.folder));
        command.envs(MPI_SETTINGS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        Ok(())
    }

    /// Takes what has been sent so far.
    pub fn finish(self) -> Result<Findings> {
        self.socket.shutdown(Shutdown::Read).context("cannot stop listening for findings")?;
        Ok(self.listener.join().map_err(|_| anyhow!("the findings were lost"))?.finish())
    }
}

fn can_preload(path: &Path) -> bool {
    !path.to_string_lossy().contains(SEPARATORS)
}

fn socket_in(folder: &TempDir) -> PathBuf {
    folder.path().join("socket")
}

fn listen(socket: &UnixListener) -> Collector {
    let mut collector = Collector::default();
    // A socket that has been shut down yields the connections that were waiting, and then this error.
    let is_open = |next: &std::io::Result<_>| !next.as_ref().is_err_and(|it| it.kind() == ErrorKind::InvalidInput);
    for mut stream in socket.incoming().take_while(is_open).flatten() {
        let mut bytes = Vec::new();
        _ = stream.set_read_timeout(Some(READ_TIMEOUT)).and_then(|()| stream.read_to_end(&mut bytes));
        match decode::<(u32, Message)>(&bytes) {
            Some((process, Message::Extent(query))) => {
                _ = stream.write_all(&encode(&collector.symbols.extent(process, &query)))
            }
            Some((process, message)) => collector.take(process, message),
            None => {}
        }
    }
    collector
}
