//! Listens to the agents while the program runs.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use ferry_check_wire::{AGENT_FILE, AGENT_VARIABLE, MAILBOX_VARIABLE, Mailbox, decode};
use tempfile::TempDir;

use crate::collector::Collector;
use crate::findings::Findings;
use crate::suppressions::Suppressions;

/// The dynamic loader splits `LD_PRELOAD` at these.
const SEPARATORS: [char; 2] = [' ', ':'];
/// These let one rank copy straight from another's memory, which no page protection of that rank sees.
const MPI_SETTINGS: [(&str, &str); 3] = [
    ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
    ("OMPI_MCA_smsc", "^cma,knem,xpmem"),
    ("MPIR_CVAR_CH4_CMA_ENABLE", "0"),
];

pub struct Session {
    mailbox: &'static Mailbox,
    address: String,
    listener: JoinHandle<Collector>,
    /// Holds a link to the agent, if its own path cannot be preloaded.
    folder: Option<TempDir>,
}

impl Session {
    pub fn start() -> Result<Self> {
        let (mailbox, address) = Mailbox::create().context("cannot make System V shared memory for the findings")?;
        let listen = move || {
            let mut collector = Collector::default();
            mailbox.serve(|bytes| decode(bytes).map_or_else(Vec::new, |(process, it)| collector.answer(process, it)));
            collector
        };
        Ok(Self { mailbox, address, listener: std::thread::spawn(listen), folder: None })
    }

    /// Makes `command`, and all that it starts, report to this session.
    pub fn instrument(&mut self, command: &mut Command, agent: &Path) -> Result<()> {
        let agent = if can_preload(agent) { agent.to_owned() } else { self.link_to(agent)? };
        let own = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD").map(|(_, value)| value.map(Into::into));
        let mut preloads = agent.as_os_str().to_owned();
        if let Some(others) = own.unwrap_or_else(|| std::env::var_os("LD_PRELOAD")) {
            preloads.extend([":".as_ref(), others.as_os_str()]);
        }
        command.env("LD_PRELOAD", preloads).env(AGENT_VARIABLE, agent).env(MAILBOX_VARIABLE, &self.address);
        // AddressSanitizer would not start behind the agent, which only passes its calls on.
        let own =
            command.get_envs().find(|(name, _)| *name == "ASAN_OPTIONS").and_then(|(_, value)| value.map(Into::into));
        let mut options = own.or_else(|| std::env::var_os("ASAN_OPTIONS")).unwrap_or_default();
        options.push(":verify_asan_link_order=0");
        command.env("ASAN_OPTIONS", options);
        command.envs(MPI_SETTINGS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        Ok(())
    }

    fn link_to(&mut self, agent: &Path) -> Result<PathBuf> {
        let parent =
            Some(std::env::temp_dir()).filter(|it| it.is_absolute() && can_preload(it)).unwrap_or("/tmp".into());
        let folder = TempDir::with_prefix_in("ferry-check-", &parent);
        let folder = folder.with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        let link = self.folder.insert(folder).path().join(AGENT_FILE);
        std::os::unix::fs::symlink(agent, &link).with_context(|| format!("cannot make {}", link.display()))?;
        Ok(link)
    }

    /// Takes what has been sent so far. `status` is the program's.
    pub fn finish(self, status: ExitStatus, suppressions: &Suppressions) -> Result<Findings> {
        self.mailbox.close();
        Ok(self.listener.join().map_err(|_| anyhow!("the findings were lost"))?.finish(status, suppressions))
    }
}

fn can_preload(path: &Path) -> bool {
    !path.to_string_lossy().contains(SEPARATORS)
}
