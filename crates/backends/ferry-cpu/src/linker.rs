//! Links the images of one device with each other, as the loader has linked their libraries on the host.
//!
//! Left to the loader, an image that uses another's `declare target` variable or function would get the host's.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

use crate::module::Loaded;

/// A device's images, oldest first. It has no lock, which `fork` could leave taken.
#[derive(Default)]
pub struct Linker(ArcSwap<Vec<Weak<Loaded>>>);

impl Linker {
    pub fn images(&self) -> Vec<Arc<Loaded>> {
        self.0.load().iter().filter_map(Weak::upgrade).collect()
    }

    /// Gives `new` to the earlier images that wait for its definitions: a library starts before its executable.
    pub fn add(&self, new: &Arc<Loaded>) -> std::io::Result<()> {
        let earlier = self.images();
        let live = |all: &[Weak<Loaded>]| all.iter().filter(|it| it.strong_count() != 0).cloned().collect();
        self.0.rcu(|all| Arc::new([live(all), vec![Arc::downgrade(new)]].concat()));
        earlier.iter().try_for_each(|image| image.bind_to(new))
    }
}

/// Plugins may define one name each. What an image depends on is loaded just before it, so the latest is taken.
pub fn provider<'a>(images: &'a [Arc<Loaded>], name: &[u8]) -> Option<(&'a Arc<Loaded>, usize)> {
    images.iter().rev().find_map(|image| Some((image, image.export(name)?)))
}
