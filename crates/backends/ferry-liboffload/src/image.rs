//! Which images a GPU can run, and the copy of one that liboffload is given.

use ferry_device::{Cause, DeviceError, Result};
use ferry_gpu::Variables;
use ferry_gpu::bitcode::{self, Compiler};
use ferry_model::{Image, ImageFormat, Vendor};
use memchr::memmem;

use crate::api::{Release, output};
use crate::gpu::Gpu;
use crate::names;

/// Any machine code that liboffload takes is as good as another.
const NATIVE_RANK: u32 = bitcode::RANK + 1;

/// How well `image` suits `gpu`, which is called `name`.
pub fn fit(gpu: &Gpu, name: &str, image: &Image<'_>) -> Result<u32> {
    let format = image.format;
    if image.vendor() != Some(gpu.vendor) {
        return Err(DeviceError::new(format!("{name} cannot run {format}")));
    }
    let unsupported = |what, help: &str| Err(DeviceError::with_help(what, help).caused_by(Cause::Unsupported));
    match (gpu.vendor, format) {
        (Vendor::Amd, ImageFormat::Bitcode) => {
            return Compiler::find(gpu.options.llvm, gpu.vendor).map(|_| bitcode::RANK);
        }
        (Vendor::Intel, ImageFormat::Bitcode) => {
            return unsupported(
                format!("ferry does not compile {format} for {name}"),
                "build it without -fopenmp-target-jit",
            );
        }
        (Vendor::Nvidia, ImageFormat::Bitcode | ImageFormat::Ptx) => {
            return unsupported(format!("liboffload is not given {format}"), "leave out --device liboffload");
        }
        _ => {}
    }
    let Image { bytes, .. } = image;
    // SAFETY: the image has this length, and the pointer is valid.
    if output(|is_valid| unsafe { gpu.api.olIsValidBinary(gpu.handle, bytes.as_ptr(), bytes.len(), is_valid) })? {
        return check_rpc_client(gpu, bytes).map(|()| NATIVE_RANK);
    }
    let architecture = &gpu.name;
    match amd_target(bytes) {
        // Its code object is too old, or it asks for another mode of XNACK or ECC.
        Some(target) if target.split(':').next() == Some(architecture) => unsupported(
            format!("{} refuses the program's image for {target}", gpu.api.path.display()),
            "build it with that LLVM, and check HSA_XNACK",
        ),
        Some(target) => Err(DeviceError::with_help(
            format!("{name} is {architecture}, and the program has an image for {target}"),
            format!("build it with --offload-arch={architecture}"),
        )),
        None => Err(DeviceError::with_help(
            format!("the program's {format} is not for {name}"),
            "build it with --offload-arch=native",
        )),
    }
}

/// What the metadata names, such as `gfx90a:xnack+`.
fn amd_target(image: &[u8]) -> Option<&str> {
    const TRIPLE: &[u8] = b"amdgcn-amd-amdhsa--";
    let rest = &image[memmem::find(image, TRIPLE)? + TRIPLE.len()..];
    str::from_utf8(rest.split(|byte| !byte.is_ascii_alphanumeric() && !b":+-".contains(byte)).next()?).ok()
}

/// The GPU C library's client has another layout in each of liboffload's releases, and had another name before LLVM 20.
fn check_rpc_client(gpu: &Gpu, image: &[u8]) -> Result<()> {
    let client_len = match gpu.api.release {
        Release::Llvm22 => 552,
        Release::Llvm23 => 2096,
    };
    let is_served = Variables::of(image).is_none_or(|variables| {
        variables.read(b"__llvm_libc_rpc_client").is_none()
            && variables.read(b"__llvm_rpc_client").is_none_or(|client| client.len() == client_len)
    });
    is_served.then_some(()).ok_or_else(|| {
        let what = format!("{} cannot serve the GPU C library of the program's LLVM", gpu.api.path.display());
        DeviceError::with_help(what, "build it with LLVM 22 or 23, and set FERRY_LLVM to the same")
            .caused_by(Cause::Unsupported)
    })
}

/// A copy of `image` that liboffload can load.
pub fn prepared(gpu: &Gpu, image: &Image<'_>) -> Result<Vec<u8>> {
    let mut copy = match image.format {
        ImageFormat::Bitcode => {
            let code = Compiler::find(gpu.options.llvm, gpu.vendor)?.compile(image, &gpu.name)?;
            check_rpc_client(gpu, &code).map(|()| code.to_vec())?
        }
        _ => image.bytes.to_vec(),
    };
    if gpu.vendor != Vendor::Intel {
        names::hide_in_image(&mut copy);
    }
    Ok(copy)
}
