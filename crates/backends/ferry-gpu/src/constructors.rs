//! The functions that run once in an image. NVIDIA's linker makes no `.init_array`, so there the host gathers them.

use std::collections::HashSet;
use std::ffi::{CStr, CString};

use ferry_device::{DeviceAddr, DeviceError, Module, Op, Queue, Result};
use ferry_model::HostAddr;
use memchr::memmem;

/// An image's constructors or its destructors.
#[derive(Debug, Clone, Copy)]
pub enum FunctionArray {
    Init,
    Fini,
}

impl FunctionArray {
    fn prefix(self) -> &'static str {
        match self {
            Self::Init => "__init_array_object_",
            Self::Fini => "__fini_array_object_",
        }
    }

    /// For an image that lacks the kernel which runs the array. In some builds clang 19 makes a plain function of that.
    pub fn warn_if_lost(self, image: &[u8]) {
        self.loss(image).inspect(|warning| eprintln!("ferry: warning: {warning}"));
    }

    fn loss(self, image: &[u8]) -> Option<String> {
        let what = if let Self::Init = self { "constructors" } else { "destructors" };
        let help = "clang 19 leaves that kernel out at random; link the program again, or use a later clang";
        prioritised(image, self.prefix()).first()?;
        Some(format!("the GPU's image has {what} and no kernel for them, so they do not run\n  help: {help}"))
    }

    /// Builds the array that `nvptx$device$init` or `nvptx$device$fini` goes through, in the `module` of `image`.
    /// `upload` gives a device copy that lives as long as the module.
    pub fn gather(
        self,
        image: &[u8],
        module: &dyn Module,
        queue: &mut dyn Queue,
        upload: impl FnOnce(&mut dyn Queue, &[u64]) -> Result<DeviceAddr>,
    ) -> Result<()> {
        let bounds: [&CStr; 2] = match self {
            Self::Init => [c"__init_array_start", c"__init_array_end"],
            Self::Fini => [c"__fini_array_start", c"__fini_array_end"],
        };
        let mut variables = Vec::new();
        for name in prioritised(image, self.prefix()) {
            variables.extend(module.variable(&name)?.filter(|it| it.size == Some(size_of::<u64>())));
        }
        let mut functions = vec![0_u64; variables.len()];
        let reads = Vec::from_iter(functions.iter_mut().zip(variables).map(|(function, variable)| Op::Download {
            to: HostAddr::of(std::ptr::from_mut(function)),
            from: variable.address,
            len: size_of::<u64>(),
        }));
        // SAFETY: each variable is a pointer, and the vector outlives the wait.
        unsafe { queue.transfer(&reads) }.and(queue.finish())?;
        let table = upload(queue, &functions)?;
        for (name, bound) in bounds.into_iter().zip([table, table + size_of_val(&*functions)]) {
            let missing = || DeviceError::new(format!("the device image lacks {}", name.to_string_lossy()));
            let to = module.variable(name)?.ok_or_else(missing)?.address;
            // SAFETY: the variable is a pointer.
            unsafe { queue.transfer(&[Op::Store { to, word: bound.0 }]) }?;
        }
        Ok(())
    }
}

/// The variables whose names begin with `prefix` and end in `_PRIORITY`, by rising priority and then as listed.
/// Names are plain text in cubins and in PTX alike.
fn prioritised(image: &[u8], prefix: &str) -> Vec<CString> {
    let mut seen = HashSet::new();
    let mut found: Vec<(u32, &str)> = memmem::find_iter(image, prefix)
        .filter_map(|start| {
            let len =
                image[start..].iter().take_while(|&&it| it.is_ascii_alphanumeric() || b"_$".contains(&it)).count();
            let name = str::from_utf8(&image[start..start + len]).ok()?;
            Some((name.rsplit('_').next()?.parse().ok()?, name))
        })
        .filter(|&(_, name)| seen.insert(name))
        .collect();
    found.sort_by_key(|&(priority, _)| priority);
    found.into_iter().filter_map(|(_, name)| CString::new(name).ok()).collect()
}

#[test]
fn only_listed_functions_can_be_lost() {
    let image = b"\0__init_array_start\0__fini_array_start\0__init_array_object_table_1f_65535\0";
    assert!(FunctionArray::Init.loss(image).is_some_and(|warning| warning.contains("has constructors")));
    assert_eq!(FunctionArray::Fini.loss(image), None);
}

#[test]
fn constructors_are_ordered_by_priority() {
    let text = b"\0init_b_1f_65535\0init_c_2e_101 = x; init_a_0d_65535\0init_b_1f_65535\0init_junk\0";
    assert_eq!(prioritised(text, "init_"), [c"init_c_2e_101", c"init_b_1f_65535", c"init_a_0d_65535"]);
}
