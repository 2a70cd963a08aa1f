//! Chooses the back ends and observers that the settings ask for. A new kind of device is added here.

use std::sync::Arc;

use ferry_core::{Observer, Observers, Options, Runtime};
use ferry_cpu::CpuBackend;
use ferry_cuda::CudaBackend;
use ferry_device::pool::PoolLimits;
use ferry_device::{Backend, DeviceError};
use ferry_inspect::Log;
use ferry_liboffload::LiboffloadBackend;
use ferry_model::{HostAddr, Vendor};
use ferry_remote::{Cluster, IsolatedBackend, IsolatedOptions, RankBackend};
use ferry_sys::sanitizer::Sanitizer;

use crate::settings::no_zero_copy;
use crate::{DeviceKind, Settings};

/// Says where the program has called into the runtime.
type Caller = fn() -> HostAddr;

impl Settings {
    /// In the order in which their devices are numbered. No driver is loaded yet, but a job of `ferry mpi` is joined.
    pub fn backends(&self) -> Vec<Box<dyn Backend>> {
        let local = self.local_backends().into_iter().filter(|&(kind, _)| self.uses(kind));
        if let Some(cluster) = Cluster::join(abort_on_lost_device) {
            if self.cpu.zero_copy && self.device.is_none_or(|kind| kind == DeviceKind::Cpu) {
                ferry_inspect::print(format_args!("warning: {}", no_zero_copy("a device of `ferry mpi`")));
            }
            let remote =
                |(kind, twin): (DeviceKind, _)| Box::new(RankBackend::new(cluster.clone(), kind.name(), twin)) as _;
            return local.map(remote).collect();
        }
        if self.device == Some(DeviceKind::Isolated) {
            return vec![Box::new(IsolatedBackend::new(Box::new(CpuBackend::new(self.cpu)), self.isolated()))];
        }
        local.map(|(_, backend)| backend).collect()
    }

    /// Never both of the back ends for NVIDIA's GPUs, which would make two devices of each.
    fn uses(&self, kind: DeviceKind) -> bool {
        match self.device {
            None => kind != DeviceKind::Liboffload,
            Some(DeviceKind::Liboffload) => !matches!(kind, DeviceKind::Cuda | DeviceKind::Cpu),
            // A rank's device is isolated anyway.
            Some(DeviceKind::Isolated) => kind == DeviceKind::Cpu,
            Some(only) => kind == only,
        }
    }

    pub(crate) fn local_backends(&self) -> Vec<(DeviceKind, Box<dyn Backend>)> {
        let options = self.gpu;
        vec![
            (DeviceKind::Cuda, Box::new(CudaBackend::new(options))),
            (DeviceKind::Liboffload, Box::new(LiboffloadBackend::new(Vendor::Nvidia, options))),
            (DeviceKind::Amd, Box::new(LiboffloadBackend::new(Vendor::Amd, options))),
            (DeviceKind::Intel, Box::new(LiboffloadBackend::new(Vendor::Intel, options))),
            (DeviceKind::Cpu, Box::new(CpuBackend::new(self.cpu))),
        ]
    }

    fn isolated(&self) -> IsolatedOptions {
        IsolatedOptions { service: "cpu", listener: None, lost: abort_on_lost_device }
    }

    /// It has no other devices than checked ones, and no pool that would hide an allocation's ends.
    fn checked_runtime(&self, mut observers: Vec<Arc<dyn Observer>>) -> Runtime {
        let started = ferry_check_probe::start(Box::new(CpuBackend::new(self.cpu)), self.cpu.devices, self.isolated());
        let (backend, probe) = started.inspect_err(abort_on_lost_device).expect("a failure has ended the program");
        observers.push(probe);
        let options = Options { pool: PoolLimits { largest: Some(0), idle: Some(0) }, ..self.core };
        Runtime::new(vec![backend], options, Arc::new(Observers::new(observers)))
    }

    /// A sanitizer sees only its own process, so that is where its CPU devices are.
    fn sanitized_runtime(
        &self,
        sanitizer: Sanitizer,
        mut observers: Vec<Arc<dyn Observer>>,
        caller: Caller,
    ) -> Runtime {
        if self.device == Some(DeviceKind::Isolated) {
            let name = sanitizer.name();
            ferry_inspect::print(format_args!(
                "warning: {name} cannot see an isolated device, so CPU devices are used"
            ));
        }
        let wrap = |(kind, backend): (DeviceKind, _)| {
            if kind != DeviceKind::Cpu {
                return backend;
            }
            let (backend, recorder) = ferry_sanitize::start(sanitizer, backend, caller);
            observers.push(recorder);
            backend
        };
        let chosen = self
            .local_backends()
            .into_iter()
            .filter(|&(kind, _)| if self.check { kind == DeviceKind::Cpu } else { self.uses(kind) });
        Runtime::new(chosen.map(wrap).collect(), self.core, Arc::new(Observers::new(observers)))
    }

    /// The log is told of each event before the other `observers`.
    pub fn runtime(&self, mut observers: Vec<Arc<dyn Observer>>, caller: Caller) -> (Runtime, Arc<Log>) {
        let log = Arc::new(Log::default());
        log.set_info(self.info);
        observers.insert(0, Arc::clone(&log) as _);
        let runtime = match Sanitizer::active() {
            Some(sanitizer) if !Cluster::is_offered() => self.sanitized_runtime(sanitizer, observers, caller),
            _ if self.check => self.checked_runtime(observers),
            _ => Runtime::new(self.backends(), self.core, Arc::new(Observers::new(observers))),
        };
        (runtime.with_available(self.available.clone()), log)
    }
}

/// The data on a device that has gone cannot be had back, so the program ends as it would in a construct.
fn abort_on_lost_device(error: &DeviceError) {
    ferry_remote::report(error);
    ferry_remote::announce_exit();
    std::process::abort()
}
