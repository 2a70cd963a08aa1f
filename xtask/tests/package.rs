//! Installs ferry in each way, away from the checkout, and uses it as someone who is not root and cannot write at home.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, ferry, output};
use tempfile::TempDir;

/// Who runs the commands when root runs the tests.
const NOBODY: u32 = 65534;
const OFFLOAD: [&str; 2] = ["-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu"];

static PACKAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dist");
    let mut xtask = Command::new(env!("CARGO_BIN_EXE_xtask"));
    output(xtask.args(["package", "--ferry"]).arg(ferry()).arg("--out").arg(&out)).unwrap();
    out
});

fn project() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/project")
}

/// A machine of one's own: a home that is read-only, and a `tmp` that is open to all.
struct Machine(TempDir);

impl Machine {
    fn new() -> Result<Self> {
        let machine = Self(tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir_in("/tmp")?);
        machine.folder("home", 0o555)?;
        machine.folder("tmp", 0o1777)?;
        Ok(machine)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn folder(&self, name: &str, mode: u32) -> Result<PathBuf> {
        fs::create_dir(self.path(name))?;
        fs::set_permissions(self.path(name), Permissions::from_mode(mode))?;
        Ok(self.path(name))
    }

    fn is_root(&self) -> bool {
        self.0.path().metadata().is_ok_and(|it| it.uid() == 0)
    }

    fn as_user(&self, program: &str) -> Command {
        let mut command = clean_command(self.path(program), &[]);
        command.env("HOME", self.path("home")).env("TMPDIR", self.path("tmp")).env_remove("XDG_CACHE_HOME");
        command.env("OMP_TARGET_OFFLOAD", "mandatory").current_dir(self.path("home"));
        if self.is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// The one file that `cargo install` leaves. A copy by another process cannot be left open in a forked test.
    fn add_lone_command(&self) -> Result<()> {
        output(Command::new("install").arg(ferry()).arg(self.path("ferry"))).map(drop)
    }

    /// Links `program` against LLVM's runtime.
    fn add_program(&self, link: &[&str]) -> Result<()> {
        let (llvm, source) = (Llvm::new(NEWEST), project().join("in_c.c"));
        let link: Vec<_> = link.iter().map(|flag| flag.replace("LLVM", &llvm.libdir.to_string_lossy())).collect();
        llvm.build(&source, &self.path("program"), &[], &link)
    }

    fn run_at_once(&self, ferry: &str, ranks: usize) -> Result<()> {
        let start = |_| self.as_user(ferry).arg("run").arg(self.path("program")).stderr(Stdio::piped()).spawn();
        for rank in (0..ranks).map(start).collect::<Result<Vec<_>, _>>()? {
            let done = rank.wait_with_output()?;
            assert!(done.status.success() && done.stderr.is_empty(), "{done:?}");
        }
        Ok(())
    }

    fn libdir(&self, command: &mut Command) -> Result<PathBuf> {
        Ok(output(command.arg("libdir"))?.trim().into())
    }

    /// What the user's commands have unpacked.
    fn unpacked(&self) -> Result<Vec<String>> {
        let mut find = Command::new("find");
        let listing = output(find.arg(self.path("tmp")).args(["-path", "*/ferry-*", "-type", "f", "-printf", "%f\n"]))?;
        Ok(listing.lines().map(String::from).collect())
    }

    fn add_tarball(&self, name: &str) -> Result<PathBuf> {
        let tarball = PACKAGES.join(format!("ferry-{}-x86_64-linux.tar.gz", env!("CARGO_PKG_VERSION")));
        let prefix = self.folder(name, 0o755)?;
        output(Command::new("tar").args(["--strip-components=1", "-pxf"]).arg(tarball).arg("-C").arg(&prefix))?;
        Ok(prefix)
    }
}

#[test]
fn the_lone_command_serves_64_ranks_that_start_at_once() -> Result<()> {
    let machine = Machine::new()?;
    machine.add_lone_command()?;
    machine.add_program(&[])?;
    machine.run_at_once("ferry", 64)?;
    let unpacked = machine.unpacked()?;
    assert_eq!(unpacked.iter().filter(|name| *name == "libomptarget.so").count(), 1);
    assert!(!unpacked.iter().any(|name| name.starts_with('.')), "files are left over: {unpacked:?}");

    let library = machine.libdir(&mut machine.as_user("ferry"))?.join("libomptarget.so");
    fs::write(library, "cut short")?;
    machine.run_at_once("ferry", 1)
}

#[test]
fn nothing_is_unpacked_where_another_user_could_replace_it() -> Result<()> {
    let machine = Machine::new()?;
    machine.add_lone_command()?;
    let (open, behind_open) = (machine.folder("open", 0o777)?, machine.folder("open/closed", 0o1777)?);
    symlink(&behind_open, machine.path("link"))?;
    let mut caches = vec![open.clone(), behind_open.clone(), machine.path("link")];
    if machine.is_root() {
        caches.push(machine.folder("theirs", 0o1777)?);
        chown(machine.path("theirs"), Some(NOBODY - 1), None)?;
    }
    for cache in caches {
        let libdir = machine.libdir(machine.as_user("ferry").env("XDG_CACHE_HOME", &cache))?;
        assert!(libdir.starts_with(machine.path("tmp")), "{cache:?} was used");
        assert!(!cache.join("ferry").exists());
    }

    let mut careless = machine.as_user("/bin/sh");
    careless.env("XDG_CACHE_HOME", machine.folder("cache", 0o1777)?);
    let libdir = machine.libdir(careless.args(["-c", "umask 0; \"$0\" \"$1\""]).arg(machine.path("ferry")))?;
    assert!(libdir.starts_with(machine.path("cache")));
    for path in [libdir.join("libomptarget.so"), libdir.clone(), libdir.join("..")] {
        assert_eq!(path.metadata()?.mode() & 0o022, 0, "others can write to {path:?}");
    }

    let flags = machine.as_user("ferry").arg("flags").output()?;
    assert!(!String::from_utf8(flags.stdout)?.contains("rpath"), "a program would trust a temporary folder for good");
    let warning = String::from_utf8(flags.stderr)?;
    assert!(warning.contains("ferry run") && warning.contains(".cache/ferry: Permission denied"), "{warning}");
    Ok(())
}

#[test]
fn a_cache_may_be_open_to_a_group_only_if_that_is_the_users_own() -> Result<()> {
    let machine = Machine::new()?;
    let cache = machine.folder("cache", 0o775)?;
    let is_used = || {
        Ok::<_, anyhow::Error>(
            machine
                .libdir(Command::new(ferry()).env("XDG_CACHE_HOME", &cache).env("TMPDIR", machine.path("tmp")))?
                .starts_with(&cache),
        )
    };
    let name = |which| output(Command::new("id").arg(which));
    assert_eq!(is_used()?, name("-un")? == name("-gn")?);
    if machine.is_root() {
        chown(&cache, None, Some(NOBODY))?;
        assert!(!is_used()?);
    }
    Ok(())
}

#[test]
fn a_tree_that_someone_else_has_put_beside_the_command_is_not_used() -> Result<()> {
    let machine = Machine::new()?;
    let prefix = machine.add_tarball("prefix")?;
    let libdir = || machine.libdir(&mut machine.as_user("prefix/bin/ferry"));
    assert_eq!(libdir()?, prefix.join("lib/ferry"));
    if machine.is_root() {
        chown(prefix.join("lib"), Some(NOBODY - 1), None)?;
        assert!(libdir()?.starts_with(machine.path("tmp")));
    }
    Ok(())
}

#[test]
fn the_deb_lies_beside_llvm_and_unpacks_nothing() -> Result<()> {
    let (machine, deb) = (Machine::new()?, PACKAGES.join(format!("ferry_{}_amd64.deb", env!("CARGO_PKG_VERSION"))));
    output(Command::new("dpkg-deb").arg("-x").arg(&deb).arg(machine.path("root")))?;
    let files = output(Command::new("find").arg(machine.path("root")).args(["!", "-type", "d", "-printf", "/%P\n"]))?;
    assert!(files.lines().all(|file| file.to_lowercase().contains("ferry")), "{files}");
    assert!(files.lines().filter(|file| file.contains("libomptarget")).all(|file| file.starts_with("/usr/lib/ferry/")));

    machine.add_program(&[])?;
    machine.run_at_once("root/usr/bin/ferry", 64)?;
    assert_eq!(machine.libdir(&mut machine.as_user("root/usr/bin/ferry"))?, machine.path("root/usr/lib/ferry"));
    assert_eq!(machine.unpacked()?, [""; 0]);

    // This one needs a copy of the runtime to preload, which cannot go into the package's folder.
    machine.add_program(&["-Wl,--disable-new-dtags,-rpath,LLVM"])?;
    machine.run_at_once("root/usr/bin/ferry", 4)?;

    let page = output(Command::new("zcat").arg(machine.path("root/usr/share/man/man1/ferry-run.1.gz")))?;
    assert!(page.contains(".TH ferry-run 1") && page.contains("FERRY_DEVICE"), "{page}");
    let complete = "source $0; COMP_WORDS=(ferry flags --f); COMP_CWORD=2; _ferry ferry --f flags; echo $COMPREPLY";
    let script = machine.path("root/usr/share/bash-completion/completions/ferry");
    assert_eq!(output(Command::new("bash").args(["-c", complete]).arg(script))?, "--fortran\n");
    Ok(())
}

#[test]
fn the_tarball_works_wherever_it_is_put() -> Result<()> {
    let machine = Machine::new()?;
    let prefix = machine.add_tarball("first")?;
    machine.add_program(&[])?;
    symlink(prefix.join("bin/ferry"), machine.path("link"))?;
    machine.run_at_once("link", 64)?;
    assert_eq!(machine.unpacked()?, [""; 0]);

    fs::write(prefix.join("lib/ferry/build"), "another")?;
    assert!(machine.libdir(&mut machine.as_user("link"))?.starts_with(machine.path("tmp")));
    output(Command::new(prefix.join("bin/ferry")).arg("install").arg(&prefix))?;
    assert_eq!(machine.libdir(&mut machine.as_user("link"))?, prefix.join("lib/ferry"));

    fs::rename(prefix, machine.path("with space"))?;
    machine.run_at_once("with space/bin/ferry", 1)
}

#[test]
fn cmake_and_pkg_config_build_programs_that_run_by_themselves() -> Result<()> {
    let machine = Machine::new()?;
    let (prefix, build) = (machine.add_tarball("prefix")?, machine.path("build"));
    let [clang, flang] = ["clang", "flang"].map(|driver| format!("{driver}-{NEWEST}"));
    let mut configure = Command::new("cmake");
    configure.env("CC", &clang).env("FC", &flang).env("CMAKE_PREFIX_PATH", &prefix);
    output(configure.arg("-S").arg(project()).arg("-B").arg(&build))?;
    output(Command::new("cmake").arg("--build").arg(&build))?;

    for sanitizer in ["thread", "address"] {
        let build = machine.path(sanitizer);
        output(configure.arg("-B").arg(&build).arg(format!("-DFERRY_SANITIZE={sanitizer}")))?;
        output(Command::new("cmake").arg("--build").arg(&build).args(["--target", "in_c"]))?;
        let checked = Command::new(prefix.join("bin/ferry")).arg("check").arg(build.join("in_c")).output()?;
        let said = String::from_utf8_lossy(&checked.stderr).to_lowercase();
        ensure!(checked.status.success() && said.contains(&format!("{sanitizer}sanitizer has judged")), "{said}");
    }
    for (compiler, package, source) in [(&clang, "ferry", "in_c.c"), (&flang, "ferry-fortran", "in_fortran.f90")] {
        let mut ask = Command::new("pkg-config");
        let flags =
            output(ask.args(["--cflags", "--libs", package]).env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")))?;
        let mut compile = Command::new(compiler);
        compile.args(OFFLOAD).arg(project().join(source)).args(flags.split_whitespace());
        output(compile.arg("-o").arg(build.join(package)))?;
    }
    for program in ["build/in_c", "build/in_fortran", "build/ferry", "build/ferry-fortran"] {
        output(&mut machine.as_user(program)).with_context(|| format!("{program} failed"))?;
    }
    Ok(())
}
