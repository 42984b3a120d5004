//! The symbolic links that a path passes through. Whoever controls one decides where it leads.

use std::path::{Component, Path, PathBuf};

/// Linux's limit.
const MAX_LINKS: usize = 40;

#[derive(Debug, PartialEq)]
pub struct Route {
    /// In the order in which they are followed, each within its real directory.
    pub links: Vec<PathBuf>,
    /// The real path. It need not exist.
    pub end: PathBuf,
}

impl Route {
    /// `None` for an empty path, or one that loops.
    pub fn to(path: &Path) -> Option<Self> {
        Self::by(path, &|it| it.read_link().ok())
    }

    /// The same in another tree. `read_link` gets paths that are real but for their last name.
    pub fn by(path: &Path, read_link: &impl Fn(&Path) -> Option<PathBuf>) -> Option<Self> {
        let (links, end) = (Vec::new(), PathBuf::new());
        let mut route = Self { links, end };
        route.follow(&std::path::absolute(path).ok()?, read_link)?;
        Some(route)
    }

    fn follow(&mut self, path: &Path, read_link: &impl Fn(&Path) -> Option<PathBuf>) -> Option<()> {
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => _ = self.end.pop(),
                _ => self.end.push(component),
            }
            if let Some(target) = read_link(&self.end) {
                (self.links.len() < MAX_LINKS).then_some(())?;
                self.links.push(self.end.clone());
                self.end.pop();
                self.follow(&target, read_link)?;
            }
        }
        Some(())
    }

    /// The links, and then the end.
    pub fn stops(self) -> impl Iterator<Item = PathBuf> {
        self.links.into_iter().chain([self.end])
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_within_links_are_found() {
        let guard = tempfile::tempdir().unwrap();
        let root = guard.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("real/deep")).unwrap();
        symlink(root.join("real/deep"), root.join("directory")).unwrap();
        symlink("directory/../missing", root.join("file")).unwrap();
        symlink("loop", root.join("loop")).unwrap();

        let stops = Vec::from_iter(Route::to(&root.join("file")).unwrap().stops());
        let expected = ["file", "directory", "real/missing"].map(|name| root.join(name));
        assert_eq!(stops, expected);
        assert_eq!(Route::to(&root.join("loop")), None);
    }
}
