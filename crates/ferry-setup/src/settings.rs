//! The variables that configure the runtime. `docs/settings.md` lists each of them, and a test holds it to that.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferry_core::{Options, Refcount, Selector};
use ferry_cpu::{CpuOptions, Imports};
use ferry_device::DeviceNum;
use ferry_device::pool::PoolLimits;
use ferry_gpu::Llvm;
use ferry_gpu::{GeometryOptions, GpuOptions};
use ferry_inspect::Info;
use ferry_profile::Link;

use crate::launcher;
use crate::reader::{self, Reader};

/// The largest number that libomp and the CUDA driver take.
const C_INT_MAX: usize = i32::MAX as usize;
const MOST_COPY_THREADS: usize = 64;

/// The value of `FERRY_DEVICE`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu,
    Cuda,
    Amd,
    Intel,
    /// Every vendor's GPUs through liboffload, NVIDIA's too.
    Liboffload,
    Isolated,
}

const DEVICE_KINDS: [(&str, DeviceKind); 6] = [
    ("cpu", DeviceKind::Cpu),
    ("cuda", DeviceKind::Cuda),
    ("amd", DeviceKind::Amd),
    ("intel", DeviceKind::Intel),
    ("liboffload", DeviceKind::Liboffload),
    ("isolated", DeviceKind::Isolated),
];

impl DeviceKind {
    pub(crate) fn name(self) -> &'static str {
        DEVICE_KINDS.iter().find(|(_, kind)| *kind == self).map_or("", |(name, _)| name)
    }
}

/// The value of `OMP_DEFAULT_DEVICE`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DefaultDevice {
    /// libomp reads this form itself.
    Number,
    Initial,
    Invalid,
    First(Selector),
}

impl DefaultDevice {
    fn parse(text: &str) -> Option<Self> {
        match text {
            "initial" => Some(Self::Initial),
            "invalid" => Some(Self::Invalid),
            _ if text.parse::<i64>().is_ok() => Some(Self::Number),
            _ => Selector::parse(text).map(Self::First),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Settings {
    /// `None` uses every kind that the program has an image for.
    pub device: Option<DeviceKind>,
    pub available: Option<Selector>,
    pub default_device: Option<DefaultDevice>,
    /// Whether `ferry run` gives each MPI rank of a host its own default device.
    pub device_per_rank: bool,
    pub info: Info,
    pub core: Options,
    pub cpu: CpuOptions,
    /// Most of these hold for liboffload's GPUs too.
    pub gpu: GpuOptions,
    pub profile: Option<ferry_profile::Options>,
    /// Whether `ferry check` has started the program.
    pub check: bool,
}

impl Settings {
    /// A variable that cannot be read gets a warning on standard error, and its default.
    pub fn from_environment() -> Self {
        let (settings, warnings) = Self::read(reader::environment);
        warnings.iter().for_each(|warning| ferry_inspect::print(format_args!("warning: {warning}")));
        settings
    }

    /// The settings that `variable` gives, and a warning for each one that cannot be read.
    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> (Self, Vec<String>) {
        let mut read = Reader::new(&variable);
        let info_words =
            "a bit mask, or words from all, arguments, lookups, table, mappings, kernels, transfers, absent";
        let cpu = cpu_options(&mut read);
        let settings = Self {
            device: read.choice("FERRY_DEVICE", &DEVICE_KINDS),
            available: read.value(
                "OMP_AVAILABLE_DEVICES",
                "a list of numbers or traits, such as kind(gpu)",
                Selector::parse,
            ),
            default_device: read.value(
                "OMP_DEFAULT_DEVICE",
                "a number, initial, invalid or a trait",
                DefaultDevice::parse,
            ),
            device_per_rank: read.switch("FERRY_DEVICE_PER_RANK").unwrap_or(false),
            info: read.value("LIBOMPTARGET_INFO", info_words, Info::parse).unwrap_or_default(),
            core: core_options(&mut read),
            cpu,
            gpu: gpu_options(&mut read, cpu.copy_threads),
            profile: profile_options(&mut read, &variable),
            check: variable(ferry_check_probe::MAILBOX_VARIABLE).is_some(),
        };
        let copying = match settings.device {
            _ if settings.check => Some("`ferry check`"),
            Some(DeviceKind::Isolated) => Some("an isolated device"),
            Some(DeviceKind::Cuda | DeviceKind::Amd | DeviceKind::Intel | DeviceKind::Liboffload) => Some("a GPU"),
            Some(DeviceKind::Cpu) | None => None,
        };
        if let Some(what) = copying.filter(|_| settings.cpu.zero_copy) {
            read.warnings.push(no_zero_copy(what));
        }
        (settings, read.warnings)
    }
}

pub(crate) fn no_zero_copy(what: &str) -> String {
    format!("FERRY_ZERO_COPY has no effect, since {what} keeps its own copy of the data")
}

fn core_options(read: &mut Reader<'_>) -> Options {
    let refcounts = [("openmp", Refcount::PerConstruct), ("llvm", Refcount::PerItem)];
    Options {
        refcount: read.choice("FERRY_REFCOUNT", &refcounts).unwrap_or_default(),
        pool: PoolLimits {
            largest: read.size("LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD"),
            idle: read.size("FERRY_POOL_LIMIT"),
        },
        always_attach: read.switch("LIBOMPTARGET_TREAT_ATTACH_AUTO_AS_ALWAYS").unwrap_or(false),
    }
}

fn cpu_options(read: &mut Reader<'_>) -> CpuOptions {
    CpuOptions {
        devices: read.number("FERRY_CPU_DEVICES", 0..=DeviceNum::LIMIT).unwrap_or(CpuOptions::default().devices),
        copy_threads: read.number("FERRY_COPY_THREADS", 1..=MOST_COPY_THREADS),
        team_threads: read.number("KMP_TEAMS_THREAD_LIMIT", 1..=C_INT_MAX),
        zero_copy: read.switch("FERRY_ZERO_COPY").unwrap_or(false),
        image_folder: image_folder(read).map(|folder| &*Box::<Path>::leak(folder.into())),
        imports: Imports { bind: ferry_kmp::bind_import, loaded: ferry_kmp::image_loaded },
    }
}

/// `perf` and Valgrind read symbols only from files that have a name. Each leaves a mark in its program's environment.
fn image_folder(read: &Reader<'_>) -> Option<PathBuf> {
    let is_valgrind = || read.path("LD_PRELOAD").is_some_and(|list| list.to_string_lossy().contains("/vgpreload_"));
    read.path("FERRY_IMAGE_FOLDER").or_else(|| {
        let cache = || read.path("XDG_CACHE_HOME").or_else(|| Some(read.path("HOME")?.join(".cache")));
        let folder = (read.path("PERF_BUILDID_DIR").is_some() || is_valgrind()).then(cache)??.join("ferry/images");
        // Nobody has asked for it, so a folder that will not do must not stop the program.
        ferry_sys::files::make_folder_for_code(&folder).then_some(folder)
    })
}

fn gpu_options(read: &mut Reader<'_>, copy_threads: Option<usize>) -> GpuOptions {
    let defaults = GeometryOptions::default();
    let mut nonzero = |name| read.number(name, 0..=C_INT_MAX).map(|it| it as u32).filter(|&it| it != 0);
    let (max_teams, max_threads) = (nonzero("OMP_NUM_TEAMS"), nonzero("OMP_TEAMS_THREAD_LIMIT"));
    let min_threads = nonzero("LIBOMPTARGET_MIN_THREADS_FOR_LOW_TRIP_COUNT").unwrap_or(defaults.min_threads);
    let debug_kind = nonzero("LIBOMPTARGET_DEVICE_RTL_DEBUG").unwrap_or(0);
    let reuse_blocks = read.switch("LIBOMPTARGET_REUSE_BLOCKS_FOR_HIGH_TRIP_COUNT").unwrap_or(defaults.reuse_blocks);
    let pins = |text: &str| if text == "mandatory" { Some(true) } else { reader::parse_switch(text) };
    let named = read.path("FERRY_LLVM").filter(|_| ferry_gpu::trusts_environment());
    GpuOptions {
        has_rpc_callback: false,
        llvm: Llvm { named: named.map(|folder| &*Box::<Path>::leak(folder.into())), linked: None },
        geometry: GeometryOptions { max_teams, max_threads, min_threads, reuse_blocks },
        shared_bytes: read.size("LIBOMPTARGET_SHARED_MEMORY_SIZE").map_or(0, |it| it.min(C_INT_MAX) as u32),
        stack_bytes: read.size("LIBOMPTARGET_STACK_SIZE"),
        heap_bytes: read.size("LIBOMPTARGET_HEAP_SIZE"),
        debug_kind,
        pin_mapped: read.value("LIBOMPTARGET_LOCK_MAPPED_HOST_BUFFERS", "on, off or mandatory", pins).unwrap_or(false),
        assume_unified: read.switch("FERRY_CUDA_ASSUME_UNIFIED").unwrap_or(false),
        copy_threads,
    }
}

/// `None` unless some output is asked for.
fn profile_options(
    read: &mut Reader<'_>,
    variable: &dyn Fn(&str) -> Option<OsString>,
) -> Option<ferry_profile::Options> {
    let mut traces =
        Vec::from_iter(["FERRY_PROFILE_TRACE", "LIBOMPTARGET_PROFILE"].into_iter().filter_map(|it| read.path(it)));
    traces.dedup();
    let summary = read.switch("FERRY_PROFILE").unwrap_or(false);
    let (json, html) = (read.path("FERRY_PROFILE_JSON"), read.path("FERRY_PROFILE_HTML"));
    if !summary && traces.is_empty() && json.is_none() && html.is_none() {
        return None;
    }
    let microseconds = read.number("LIBOMPTARGET_PROFILE_GRANULARITY", 0..=u32::MAX as usize).unwrap_or(0);
    Some(ferry_profile::Options {
        summary,
        traces,
        json,
        html,
        waste: read.switch("FERRY_PROFILE_WASTE").unwrap_or(true),
        granularity: Duration::from_micros(microseconds as u64),
        rank: launcher::rank_in(variable).map(|rank| rank as usize),
        job: launcher::job_in(variable),
        link: Link::default().with(
            read.value("FERRY_PROFILE_BANDWIDTH", Link::BANDWIDTH, Link::parse_bandwidth),
            read.value("FERRY_PROFILE_LATENCY", Link::LATENCY, Link::parse_latency),
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> (Settings, Vec<String>) {
        Settings::read(|name| pairs.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn case_spaces_and_suffixes_are_accepted() {
        let (settings, warnings) = read(&[
            ("FERRY_DEVICE", " CPU\r\n"),
            ("FERRY_POOL_LIMIT", "2 GiB"),
            ("LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD", "8k"),
            ("LIBOMPTARGET_TREAT_ATTACH_AUTO_AS_ALWAYS", "On"),
            ("LIBOMPTARGET_INFO", "Transfers"),
            ("FERRY_CPU_DEVICES", ""),
        ]);
        assert_eq!(warnings, [""; 0]);
        assert_eq!((settings.device, settings.info, settings.cpu.devices), (Some(DeviceKind::Cpu), Info::TRANSFERS, 4));
        assert_eq!((settings.core.pool.idle, settings.core.pool.largest), (Some(2 << 30), Some(8192)));
        assert!(settings.core.always_attach);
    }

    #[test]
    fn a_path_keeps_its_case_and_its_bytes() {
        use std::os::unix::ffi::OsStringExt;
        let path =
            |name: &str| (name == "FERRY_PROFILE_JSON").then(|| OsString::from_vec(b" /Caf\xe9 1.json\r".into()));
        let json = Settings::read(path).0.profile.unwrap().json.unwrap();
        assert_eq!(json.into_os_string().into_vec(), b"/Caf\xe9 1.json");
    }

    #[test]
    fn a_bad_value_is_named_and_ignored() {
        for (name, value) in
            [("FERRY_CPU_DEVICES", "257"), ("FERRY_POOL_LIMIT", "99999999999T"), ("FERRY_REFCOUNT", "gcc")]
        {
            let (settings, warnings) = read(&[(name, value)]);
            assert!(warnings.len() == 1 && warnings[0].contains(name) && warnings[0].contains(value), "{warnings:?}");
            assert_eq!((settings.cpu.devices, settings.core.pool.idle), (4, None));
        }
    }
}
