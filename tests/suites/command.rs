//! `ferry run`, `libdir`, `devices` and `flags`, and the other ways in which a process comes to load ferry.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use ferry_tests::toolchain::{Llvm, NEWEST, tested_versions};
use ferry_tests::{clean_command, ferry, libdir, output, root};

const PROBED: &str = "probe 1 of 4 devices\n";

static LLVM: LazyLock<Llvm> = LazyLock::new(|| Llvm::new(NEWEST));
static PROBE: LazyLock<PathBuf> = LazyLock::new(|| build(&LLVM, "probe", &[], &[]));

fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("command");
    std::fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

fn build(llvm: &Llvm, name: &str, flags: &[&str], link: &[&str]) -> PathBuf {
    let [flags, link] = [flags, link].map(|words| Vec::from_iter(words.iter().map(|word| word.to_string())));
    llvm.build(&root().join("tests/programs/command/probe.c"), &scratch(name), &flags, &link).unwrap();
    scratch(name)
}

/// Builds C without OpenMP.
fn build_plain(name: &str, text: &str, flags: &[&str]) -> PathBuf {
    let source = scratch(name).with_added_extension("c");
    std::fs::write(&source, text).unwrap();
    output(Command::new(format!("clang-{NEWEST}")).arg(source).args(flags).arg("-o").arg(scratch(name))).unwrap();
    scratch(name)
}

/// LLVM's runtime is there to be found, should ferry's be missed.
fn command(words: &[&str]) -> Command {
    let mut command = clean_command(ferry(), &[&LLVM.libdir]);
    command.args(words);
    command
}

/// The status and the standard error of a command that must print nothing else.
fn refusal(command: &mut Command) -> (i32, String) {
    let done = command.output().unwrap();
    assert_eq!(done.stdout, b"");
    (done.status.code().unwrap(), String::from_utf8(done.stderr).unwrap())
}

#[test]
fn run_passes_arguments_streams_and_status_through() {
    std::fs::write(scratch("input"), "from standard input").unwrap();
    let mut shell = command(&["run", "sh", "-c", r#"printf '[%s]' "$@"; cat >&2; exit 42"#, "sh", "--help", "", "--"]);
    shell.arg(OsStr::from_bytes(b"a \xff")).stdin(std::fs::File::open(scratch("input")).unwrap());
    let done = shell.output().unwrap();
    assert_eq!((&*done.stdout, &*done.stderr), (&b"[--help][][--][a \xff]"[..], &b"from standard input"[..]));
    assert_eq!(done.status.code(), Some(42));
}

#[test]
fn run_becomes_the_program_so_signals_reach_it() {
    let mut child = command(&["run", "sh", "-c", "echo $$; exec sleep 100"]).stdout(Stdio::piped()).spawn().unwrap();
    let process = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(process, child.id().to_string());
    // Rust programs ignore this signal, and that must not be inherited.
    output(Command::new("sh").args(["-c", "kill -PIPE $0", &process])).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(13));
}

#[test]
fn run_says_why_a_program_cannot_start() {
    std::fs::write(scratch("notes"), "").unwrap();
    let (status, text) = refusal(command(&["run", "notes"]).current_dir(scratch("")));
    assert!(status == 127 && text.contains("did you mean ./notes?"), "{status} {text}");
    let (status, text) = refusal(command(&["run"]).arg(scratch("notes")));
    assert!(status == 126 && text.contains("Permission denied"), "{status} {text}");
    let (status, text) = refusal(&mut command(&["run", "--cpu-devices", "257", "true"]));
    assert!(status == 2 && text.contains("256"), "{status} {text}");
    let (status, text) = refusal(&mut command(&["run", "--info", "kernel", "true"]));
    assert!(status == 2 && text.contains("'kernel'"), "{status} {text}");
    let orphan = build_plain("orphan", "int main(void) {}", &["-Wl,--dynamic-linker=/no/such/loader"]);
    let (status, text) = refusal(command(&["run"]).arg(orphan));
    assert!(status == 126 && text.contains("loader that it names is missing"), "{status} {text}");
}

#[test]
fn run_says_when_its_choice_of_device_leaves_none() {
    let done = command(&["run", "--device", "cuda"]).arg(&*PROBE).output().unwrap();
    let text = String::from_utf8(done.stderr).unwrap();
    assert!(!done.status.success() && text.contains("FERRY_DEVICE has chosen another kind"), "{text}");
}

#[test]
fn run_finds_a_program_without_path() {
    assert_eq!(output(command(&["run", "--info", "-1", "echo", "found"]).env_remove("PATH")).unwrap(), "found\n");
}

#[test]
fn run_starts_a_program_once_even_with_a_loader_that_is_not_glibcs() {
    // It appends one byte to the file `starts`, and exits.
    let text = r#"static long call(long number, long a, long b, long c) {
                    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
                    return number;
                  }
                  void _start(void) { call(1, call(2, (long)"starts", 02101, 0644), (long)"x", 1), call(60, 0, 0, 0); }"#;
    let loader = build_plain("other-loader", text, &["-static-pie", "-nostdlib"]);
    let flag = format!("-Wl,--dynamic-linker={}", loader.display());
    let (program, folder) = (build_plain("other-libc", "int main(void) {}", &[&flag]), tempfile::tempdir().unwrap());
    output(command(&["run"]).arg(program).current_dir(&folder)).unwrap();
    assert_eq!(std::fs::read_to_string(folder.path().join("starts")).unwrap(), "x");
}

#[test]
fn the_variable_for_a_device_per_rank_is_read_like_any_switch() {
    for (value, expected) in [(" On ", "3\n"), (" off ", "\n"), ("", "\n")] {
        let mut shell = command(&["run", "--device", "cpu", "sh", "-c", "echo $OMP_DEFAULT_DEVICE"]);
        shell.env("FERRY_DEVICE_PER_RANK", value).env("OMPI_COMM_WORLD_LOCAL_RANK", "7");
        assert_eq!(output(&mut shell).unwrap(), expected, "{value:?}");
    }
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let (status, text) = refusal(command(&["flags"]).stdout(std::fs::File::create("/dev/full").unwrap()));
    assert!(status == 1 && text.contains("No space left"), "{status} {text}");
}

#[test]
fn run_reaches_programs_that_a_script_starts() {
    let script = command(&["run", "--cpu-devices", "2", "--info", "kernels", "sh", "-c", "$0"]).arg(&*PROBE).output();
    let done = script.unwrap();
    assert_eq!(String::from_utf8_lossy(&done.stdout), "probe 1 of 2 devices\n");
    assert!(String::from_utf8_lossy(&done.stderr).contains("device 1: "));
}

#[test]
fn run_overrides_a_search_path_in_the_program() {
    let rpath = format!("-Wl,--disable-new-dtags,-rpath,{}", LLVM.libdir.display());
    let program = build(&LLVM, "with-rpath", &[], &[&rpath]);
    let on_llvm = output(&mut clean_command(&program, &[libdir()])).unwrap_err().to_string();
    assert!(on_llvm.contains("not true: device == 1"), "{on_llvm}");
    assert_eq!(output(command(&["run"]).arg(program)).unwrap(), PROBED);
}

#[test]
fn run_overrides_a_search_path_in_a_library_that_is_opened_later() {
    let rpath = format!("-Wl,--disable-new-dtags,-rpath,{}", LLVM.libdir.display());
    let library = build(&LLVM, "with-rpath.so", &["-DPLUGIN", "-fPIC"], &["-fPIC", "-shared", &rpath]);
    let host = build_plain("opener", include_str!("../programs/command/interpreter.c"), &[]);
    assert_eq!(output(command(&["run"]).arg(host).arg(library)).unwrap(), "1/1 2/2 1/3 2/4 ");
}

#[test]
fn a_kernel_uses_the_device_variable_of_another_file_whichever_starts_first() {
    let source = root().join("tests/programs/command/extern_variable.c");
    let words = |words: &[&str]| Vec::from_iter(words.iter().map(|word| word.to_string()));
    let (library, program) = (scratch("extern.so"), scratch("extern"));
    for (in_library, in_program, devices) in
        [("-DDEFINES", "-w", &["cpu", "isolated"][..]), ("-w", "-DDEFINES", &["cpu"])]
    {
        let link = words(&["-shared", "-fPIC", "-Xoffload-linker", "-zundefs"]);
        LLVM.build(&source, &library, &words(&["-DPLUGIN", "-fPIC", in_library]), &link).unwrap();
        let link = words(&[library.to_str().unwrap(), "-Xoffload-linker", "-zundefs"]);
        LLVM.build(&source, &program, &words(&[in_program]), &link).unwrap();
        for device in devices {
            output(command(&["run", "--device", device]).arg(&program).env("OMP_TARGET_OFFLOAD", "mandatory")).unwrap();
        }
    }
}

#[test]
fn run_refuses_a_runtime_that_it_cannot_replace() {
    let text = r#"__attribute__((section("llvm_offload_entries"), used, retain)) long entry[7];
                  void __tgt_register_lib(void *descriptor) {}
                  int main(void) {}"#;
    let (status, said) = refusal(command(&["run"]).arg(build_plain("static", text, &["-static"])));
    assert!(status == 126 && said.contains("statically") && said.contains("$(ferry flags)"), "{status} {said}");

    let future = build_plain("future.so", "", &["-shared", "-Wl,-soname,libomptarget.so.99.1"]);
    let program = build_plain("future", "int main(void) {}", &[future.to_str().unwrap()]);
    let (status, said) = refusal(command(&["run"]).arg(program));
    assert!(status == 126 && said.contains("libomptarget.so.99.1") && said.contains("newer ferry"), "{status} {said}");
}

#[test]
fn libdir_is_all_that_a_program_needs() {
    assert_eq!(output(&mut clean_command(&*PROBE, &[libdir(), &LLVM.libdir])).unwrap(), PROBED);
    let file = |name: &str| libdir().join(name).canonicalize().unwrap();
    for version in ["15", "16", "17", "18.1", "19.1", "20.1", "21.1", "22.1"] {
        assert_eq!(file(&format!("libomptarget.so.{version}")), file("libomptarget.so"));
    }
}

#[test]
fn libdir_avoids_a_folder_that_others_can_write() {
    let closed = || tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap();
    let (cache, temporary) = (closed(), closed());
    let unpack = || output(command(&["libdir"]).env("XDG_CACHE_HOME", cache.path()).env("TMPDIR", temporary.path()));
    assert!(Path::new(&unpack().unwrap()).starts_with(&cache));
    std::fs::set_permissions(cache.path().join("ferry"), PermissionsExt::from_mode(0o777)).unwrap();
    assert!(Path::new(&unpack().unwrap()).starts_with(&temporary));
}

#[test]
fn a_preloaded_ferry_wins_over_llvm() {
    let mut preloaded = clean_command(&*PROBE, &[&LLVM.libdir]);
    assert_eq!(output(preloaded.env("LD_PRELOAD", libdir().join("libomptarget.so"))).unwrap(), PROBED);
}

#[test]
fn flags_link_a_program_that_needs_no_command() {
    let flags = output(&mut command(&["flags"])).unwrap();
    let (source, program) = (root().join("tests/programs/command/probe.c"), scratch("linked"));
    output(LLVM.compiler(&source).arg(&source).args(flags.split_whitespace()).arg("-o").arg(&program)).unwrap();
    assert_eq!(output(clean_command(program, &[]).env_remove("LD_LIBRARY_PATH")).unwrap(), PROBED);
}

#[test]
fn devices_lists_devices_images_and_kernels() {
    let listing = output(command(&["devices"]).env("FERRY_CPU_DEVICES", "2")).unwrap();
    assert!(listing.contains("CPU-1: CPU") && !listing.contains("CPU-2"), "{listing}");
    let listing = output(command(&["devices"]).arg(&*PROBE)).unwrap();
    for part in
        ["image 0: x86-64 code", "by clang 22", "kernel in probe, line 10", "device 3: CPU-3 (CPU) runs image 0"]
    {
        assert!(listing.contains(part), "{listing}");
    }
    let listing = output(command(&["devices"]).arg(&*PROBE).env("OMP_AVAILABLE_DEVICES", "2,0")).unwrap();
    for part in ["device 0: CPU-2", "device 1: CPU-0", "not used: CPU-1 (CPU): OMP_AVAILABLE_DEVICES"] {
        assert!(listing.contains(part) && !listing.contains("device 2"), "{listing}");
    }
    assert!(output(&mut command(&["devices", "sh"])).unwrap().contains("has no device images"));
    let (status, text) = refusal(command(&["devices"]).arg(root().join("Cargo.toml")));
    assert!(status == 1 && text.contains("is not a program"), "{status} {text}");
}

#[test]
fn libraries_of_every_compiler_share_one_runtime_in_a_host_without_openmp() {
    let mut libraries = Vec::new();
    for version in tested_versions() {
        let name = format!("clang{version}.so");
        libraries.push(build(&Llvm::new(version), &name, &["-DPLUGIN", "-fPIC"], &["-fPIC", "-shared"]));
        let listing = output(command(&["devices"]).arg(scratch(&name))).unwrap();
        assert!(listing.contains(&format!("by clang {version}")) && listing.contains("kernel in probe"), "{listing}");
    }
    let host = build_plain("interpreter", include_str!("../programs/command/interpreter.c"), &[]);
    // Each library is launched once and the first twice; then all are unloaded, and it begins again.
    let launches = (0..libraries.len()).map(|_| 1).chain([2]).collect::<Vec<_>>().repeat(2);
    let expected: String = launches.iter().zip(1..).map(|(own, all)| format!("{own}/{all} ")).collect();
    assert_eq!(output(command(&["run"]).arg(&host).args(&libraries)).unwrap(), expected);

    let mut preloaded = clean_command(&host, &[libdir(), &LLVM.libdir]);
    preloaded.env("LD_PRELOAD", libdir().join("libomptarget.so")).args(&libraries);
    assert_eq!(output(&mut preloaded).unwrap(), expected);
}
