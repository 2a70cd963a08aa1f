//! Isolated devices and MPI ranks: what they do differently from devices in the process, and how they fail.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use ferry_tests::case::Case;
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{LOOPBACK_MPI, clean_command, ferry, libdir, output, root, shell_status};

const ISOLATED: &[&str] = &["run", "--device", "isolated", "--cpu-devices", "2"];
const MPI: &[&str] = &["mpi", "-n", "2"];
const ABORTED: i32 = 134;
const TIMED_OUT: i32 = 124;

static LLVM: LazyLock<Llvm> = LazyLock::new(|| Llvm::new(NEWEST));
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("remote");
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
});
static SCENARIOS: LazyLock<PathBuf> = LazyLock::new(|| {
    let (helper, program) = (FOLDER.join("libhelper.so"), FOLDER.join("scenarios"));
    output(Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(helper).arg(source("helper.c"))).unwrap();
    let link = [format!("-L{}", FOLDER.display()), "-lhelper".into(), "-Wl,-rpath,$ORIGIN".into(), "-rdynamic".into()];
    LLVM.build(&source("scenarios.c"), &program, &[], &link).unwrap();
    program
});

fn source(name: &str) -> PathBuf {
    root().join("tests/programs/remote").join(name)
}

fn host() -> String {
    output(Command::new("uname").arg("-n")).unwrap().trim().into()
}

/// A command with a time limit, under which no region can run on the host.
fn limited(program: impl AsRef<Path>) -> Command {
    let mut command = clean_command("timeout", &[&LLVM.libdir]);
    command.args(["--kill-after=10", "120"]).arg(program.as_ref()).current_dir(&*FOLDER);
    command.envs(LOOPBACK_MPI).env("OMP_TARGET_OFFLOAD", "mandatory");
    command
}

fn scenario(under: &[&str], name: &str) -> Command {
    let mut command = limited(ferry());
    command.args(under).arg(&*SCENARIOS).arg(name);
    command
}

fn mpirun(ranks: u32) -> Command {
    let mut command = limited("mpirun");
    // Variables, since other MPIs would refuse Open MPI's options.
    command.args(["-n", &ranks.to_string()]).envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ]);
    command
}

#[derive(Debug)]
struct Outcome {
    status: i32,
    out: String,
    errors: String,
}

impl Outcome {
    fn of(command: &mut Command) -> Self {
        let done = command.output().unwrap();
        let [out, errors] = [done.stdout, done.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { status: shell_status(done.status), out, errors }
    }

    /// With no `texts`, standard error must be empty.
    #[track_caller]
    fn expect(self, status: i32, texts: &[&str]) -> Self {
        let says_all = texts.iter().all(|text| self.errors.contains(text));
        assert!(self.status == status && says_all && self.errors.is_empty() == texts.is_empty(), "{self:#?}");
        self
    }

    /// For a job that the launcher ends. Open MPI's gives the first failed rank's `status`, and MPICH's one of its own.
    #[track_caller]
    fn expect_failed_job(self, status: i32, texts: &[&str]) -> Self {
        let is_open_mpi = output(Command::new("mpirun").arg("--version")).unwrap().contains("Open MPI");
        let status = if is_open_mpi || [0, TIMED_OUT].contains(&self.status) { status } else { self.status };
        self.expect(status, texts)
    }
}

fn passes(under: &[&str], name: &str) -> String {
    Outcome::of(&mut scenario(under, name)).expect(0, &[]).out
}

enum Victim {
    Program,
    Device,
}

/// Kills a process of a scenario that stays, and sees that all the others end.
fn kill(under: &[&str], name: &str, victim: Victim) -> Outcome {
    let mut job = scenario(under, name).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let [mut first_line, mut out, mut errors] = [const { String::new() }; 3];
    let mut stdout = BufReader::new(job.stdout.take().unwrap());
    stdout.read_line(&mut first_line).unwrap();
    let processes: Vec<_> = first_line.split_whitespace().collect();
    assert_eq!(processes.len(), 3, "{:?}", job.wait_with_output());
    output(Command::new("sh").args(["-c", "kill -KILL $0", processes[victim as usize]])).unwrap();
    job.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
    stdout.read_to_string(&mut out).unwrap();
    let status = shell_status(job.wait().unwrap());
    let is_alive = |id: &&str| std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|it| !it.contains(") Z "));
    let mut polls = (0..1000).inspect(|_| std::thread::sleep(Duration::from_millis(20)));
    assert!(polls.any(|_| !processes.iter().any(is_alive)), "one of {processes:?} is left");
    Outcome { status, out, errors }
}

fn process_case(name: &str) -> (Case, Vec<PathBuf>) {
    let cases = Case::all_in(&root().join("tests/programs/process"), &["c", "cpp"]).unwrap();
    let case = cases.into_iter().find(|case| case.name() == name).unwrap();
    let command = case.build(&LLVM, &FOLDER).unwrap();
    (case, command)
}

macro_rules! on_both {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            [ISOLATED, MPI].into_iter().for_each(|under| _ = passes(under, stringify!($name)));
        }
    )*};
}

on_both!(libraries, waiting_sleeps, side_by_side, crowd, between_devices);

#[test]
fn kernels_print_in_order_with_the_host() {
    let expected = "host 0, device 0 of 2\nhost 1, device 1 of 2\nhost 2, device 0 of 2\nend\n";
    assert_eq!([ISOLATED, MPI].map(|under| passes(under, "output")), [expected; 2]);
}

#[test]
fn libraries_come_and_go_and_destructors_offload() {
    for (case, command) in ["dl_close_then_offload", "exit_static_destructor"].map(process_case) {
        [ISOLATED, MPI].into_iter().for_each(|under| case.check_under(under, &command, &[&LLVM.libdir], &[]).unwrap());
    }
}

#[test]
fn the_program_may_exit_while_a_thread_offloads() {
    Outcome::of(&mut scenario(ISOLATED, "exit_while_busy")).expect(7, &[]);
    assert_eq!(Outcome::of(&mut scenario(MPI, "exit_while_busy")).status, 7);
}

#[test]
fn a_device_has_time_for_its_exit_handlers() {
    assert_eq!([ISOLATED, MPI].map(|under| passes(under, "slow_end")), ["the device has ended\n"; 2]);
}

#[test]
fn a_forked_process_is_refused_and_disturbs_nothing() {
    for under in [ISOLATED, MPI] {
        Outcome::of(&mut scenario(under, "forked")).expect(0, &["that this one was forked from"]);
    }
}

mod isolated {
    use super::*;

    #[test]
    fn a_variable_and_the_library_are_enough() {
        let path = std::env::join_paths([libdir(), &LLVM.libdir]).unwrap();
        let mut command = limited(&*SCENARIOS);
        Outcome::of(command.arg("libraries").env("LD_LIBRARY_PATH", path).env("FERRY_DEVICE", "isolated"))
            .expect(0, &[]);
    }

    #[test]
    fn no_address_is_the_programs_too() {
        // A sandbox may forbid the last two, which turn randomisation off and make the stack's limit a hard one.
        let allowed = |flag| output(Command::new("setarch").args([flag, "true"])).is_ok();
        let settings = [
            ("exec", true),
            ("ulimit -Ss hard; exec", true),
            ("exec setarch -R", allowed("-R")),
            ("ulimit -s 8192; exec", allowed("-L")),
        ];
        for (setting, _) in settings.into_iter().filter(|&(_, allowed)| allowed) {
            let mut shell = limited("bash");
            shell.args(["-c", &format!("{setting} \"$@\""), "bash"]).arg(ferry()).args(ISOLATED);
            Outcome::of(shell.arg(&*SCENARIOS).arg("apart")).expect(0, &[]);
        }
    }

    #[test]
    fn a_host_pointer_faults_and_no_output_is_lost() {
        for name in ["fault_heap", "fault_stack"] {
            let texts =
                ["isolated device 0 died of signal 11", "at address 0x", "_touch_l", "scenarios.c:", "ferry check"];
            assert_eq!(Outcome::of(&mut scenario(ISOLATED, name)).expect(ABORTED, &texts).out, "before, inside");
        }
    }

    #[test]
    fn every_end_in_a_kernel_names_it() {
        for (name, how) in
            [("fault_in_team", "signal 11"), ("fault_overflow", "at address"), ("fault_exit", "status 0")]
        {
            Outcome::of(&mut scenario(ISOLATED, name)).expect(ABORTED, &[how, "in kernel", &format!("_{name}_l")]);
        }
    }

    #[test]
    fn a_copy_to_a_host_address_ends_the_program() {
        Outcome::of(&mut scenario(ISOLATED, "fault_copy"))
            .expect(ABORTED, &["omp_target_memcpy", "outside any kernel"]);
    }

    #[test]
    fn the_program_ends_when_a_device_is_killed() {
        kill(ISOLATED, "stay_in_kernel", Victim::Device).expect(ABORTED, &["signal 9", "_stay_in_kernel_l"]);
        kill(ISOLATED, "stay_on_host", Victim::Device).expect(ABORTED, &["isolated device 0 died of signal 9"]);
    }

    #[test]
    fn devices_end_when_the_program_is_killed() {
        kill(ISOLATED, "stay_in_kernel", Victim::Program).expect(137, &["device 0 stops", "device 1 stops", "killed"]);
    }

    #[test]
    fn an_interrupt_that_the_program_handles_spares_its_devices() {
        passes(ISOLATED, "interrupted");
    }

    #[test]
    fn a_device_keeps_none_of_the_programs_pipes_open() {
        passes(ISOLATED, "pipe_closed");
    }

    #[test]
    fn unified_shared_memory_is_refused() {
        let (_, command) = process_case("accessible_usm");
        let texts = ["requires unified_shared_memory", "isolated CPU cannot reach host memory"];
        Outcome::of(limited(ferry()).args(ISOLATED).args(command)).expect(ABORTED, &texts);
    }
}

mod mpi {
    use super::*;

    #[test]
    fn a_construct_is_one_request() {
        passes(MPI, "one_request");
    }

    #[test]
    fn a_transfer_may_pass_two_gibibytes() {
        passes(MPI, "huge");
    }

    #[test]
    fn ranks_need_no_program_and_work_over_tcp() {
        let mut job = mpirun(1);
        job.arg(ferry()).arg("mpi").arg(&*SCENARIOS).arg("between_devices");
        job.args([":", "-n", "2"]).arg(ferry()).args(["mpi", "/no/such/program"]);
        Outcome::of(job.env("OMPI_MCA_btl", "self,tcp")).expect(0, &[]);
    }

    #[test]
    fn a_job_of_several_hosts_declares_its_threads() {
        const SERIALIZED: &str = "2\n";
        let mut job = limited(ferry());
        job.args(MPI).args(["env", "OMPI_COMM_WORLD_LOCAL_SIZE=1"]).arg(&*SCENARIOS).arg("thread_level");
        assert_eq!(Outcome::of(&mut job).expect(0, &[]).out, SERIALIZED);
    }

    #[test]
    fn arguments_and_input_reach_a_program_that_never_offloads() {
        let mut job = limited(ferry());
        job.args(MPI).args(["sh", "-c", "head -c 4; echo \"$@\"", "sh", ":", "--mca", "", "a b"]);
        let outcome = Outcome::of(job.stdin(std::fs::File::open(source("helper.c")).unwrap()));
        assert_eq!(outcome.expect(0, &[]).out, "// A: --mca  a b\n");
    }

    #[test]
    fn only_one_process_gets_the_ranks() {
        let mut job = limited(ferry());
        job.args(MPI).args(["sh", "-c", "$0 default_device && ! $0 default_device"]).arg(&*SCENARIOS);
        assert_eq!(Outcome::of(&mut job).expect(0, &["another process of this job"]).out, "0\n");
    }

    #[test]
    fn a_fault_names_rank_host_and_kernel() {
        let texts = [&*format!("rank 1 on {} died of signal 11", host()), "_touch_l"];
        let Outcome { out, errors, .. } = Outcome::of(&mut scenario(MPI, "fault_heap")).expect_failed_job(1, &texts);
        // Open MPI 5 puts unfinished lines on standard error.
        let printed = out + &errors;
        assert!(printed.contains("before, ") && printed.contains("inside"), "{printed}");
    }

    #[test]
    fn a_kernel_that_exits_quietly_ends_the_job() {
        Outcome::of(&mut scenario(MPI, "fault_exit")).expect_failed_job(1, &["rank 1 on", "status 0", "_fault_exit_l"]);
    }

    #[test]
    fn the_job_ends_when_a_rank_is_killed() {
        let texts = [&*format!("rank 1 on {} died of signal 9", host()), "_stay_in_kernel_l"];
        kill(MPI, "stay_in_kernel", Victim::Device).expect_failed_job(1, &texts);
    }

    #[test]
    fn the_job_ends_when_the_program_is_killed() {
        let Outcome { status, out, errors } = kill(MPI, "stay_in_kernel", Victim::Program);
        assert!(status % 128 == 9 && (out + &errors).contains("signal 9"), "{status}: {errors}");
    }

    #[test]
    fn the_job_ends_when_a_rank_fails_before_it_starts_mpi() {
        Outcome::of(mpirun(2).arg(ferry()).args(["mpi", "./absent"])).expect_failed_job(127, &["cannot find"]);
        let killed = Outcome::of(mpirun(2).arg(ferry()).args(["mpi", "sh", "-c", "kill -KILL $$"]));
        assert_eq!(killed.status % 128, 9, "{killed:#?}");
    }

    #[test]
    fn another_version_is_refused() {
        let (mut bytes, other, mark) = (std::fs::read(ferry()).unwrap(), FOLDER.join("other-ferry"), b", protocol ");
        let places: Vec<_> =
            (0..bytes.len()).filter(|&at| bytes[at] == b',' && bytes[at..].starts_with(mark)).collect();
        places.into_iter().for_each(|at| bytes[at + mark.len()] = b'0');
        // Written by another process, so that no thread here forks while the file is open.
        std::fs::write(other.with_extension("bytes"), bytes).unwrap();
        output(Command::new("cp").arg(other.with_extension("bytes")).arg(&other)).unwrap();
        std::fs::set_permissions(&other, PermissionsExt::from_mode(0o755)).unwrap();

        let (cache, mut job) = (tempfile::tempdir().unwrap(), mpirun(1));
        job.arg(ferry()).arg("mpi").arg(&*SCENARIOS).args(["output", ":", "-n", "1", "env"]);
        job.arg(format!("XDG_CACHE_HOME={}", cache.path().display())).arg(other).args(["mpi", "any"]);
        let outcome = Outcome::of(&mut job).expect_failed_job(ABORTED, &["versions differ", "rank 1 on", "protocol 0"]);
        assert!(!outcome.out.contains("host 0"), "the program has run: {outcome:#?}");
    }

    #[test]
    fn a_program_that_uses_mpi_is_refused() {
        let program = FOLDER.join("uses_mpi");
        output(Command::new("mpicc").arg(source("uses_mpi.c")).arg("-o").arg(&program)).unwrap();
        Outcome::of(limited(ferry()).args(MPI).arg(program)).expect(1, &["uses MPI itself", "--device-per-rank"]);
    }

    #[test]
    fn what_is_missing_is_named() {
        Outcome::of(&mut scenario(&["mpi"], "output")).expect(1, &["not an MPI job", "-n 4"]);
        let mut no_mpirun = clean_command(ferry(), &[]);
        Outcome::of(no_mpirun.args(MPI).arg(&*SCENARIOS).env("PATH", "/none")).expect(1, &["install", "openmpi-bin"]);
        Outcome::of(mpirun(1).arg(ferry()).args(["mpi", "true"])).expect(1, &["has one rank"]);
    }

    #[test]
    fn neither_the_command_nor_the_library_links_mpi() {
        let listing = output(clean_command("ldd", &[]).arg(ferry()).arg(libdir().join("libomptarget.so"))).unwrap();
        assert!(listing.contains("libc.so") && !listing.contains("libmpi"), "{listing}");
    }

    #[test]
    fn each_rank_of_a_host_can_have_its_own_default_device() {
        let mut job = mpirun(4);
        job.arg(ferry())
            .args(["run", "--device-per-rank", "--cpu-devices", "3"])
            .arg(&*SCENARIOS)
            .arg("default_device");
        let out = Outcome::of(&mut job).expect(0, &[]).out;
        let mut devices: Vec<_> = out.split_whitespace().collect();
        devices.sort();
        assert_eq!(devices, ["0", "0", "1", "2"]);
    }
}
