//! The secret of a user who gave none: a file that is made on first use, and that only they can read.

use std::env;
use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use tracing::{debug, warn};

use super::Secret;
use super::unix::user_id;

const MAX_BYTES: u64 = 4096;

pub(super) fn load() -> Result<Secret> {
    let state = (env::var_os("XDG_STATE_HOME").map(PathBuf::from))
        .filter(|folder| folder.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".local/state")));
    // Under sudo, HOME may be another user's, who could not use the folders that we made there.
    let is_ours = |path: &PathBuf| {
        let nearest = path.ancestors().find_map(|path| path.metadata().ok());
        nearest.is_some_and(|found| found.uid() == user_id())
    };
    let at_home = state.map(|folder| folder.join("gradwell/token"));
    let temporary = env::temp_dir().join(format!("gradwell-{}.token", user_id()));
    from_first_usable(at_home.filter(is_ours).into_iter().chain([temporary]))
}

fn from_first_usable(paths: impl IntoIterator<Item = PathBuf>) -> Result<Secret> {
    let (fresh, mut failures) = (Secret::random()?, Vec::new());
    for path in paths {
        let shown = path.display();
        match open_or_create(&path, &fresh) {
            Ok((file, metadata)) => {
                debug!("no secret was given, so it is the one in {shown}");
                return read(file, &metadata).with_context(|| format!("your secret in {shown}"));
            }
            Err(error) => failures.push(format!("{shown}: {error}")),
        }
    }
    warn!(
        "cannot keep a secret ({}), so commands started apart from this one cannot reach it; give \
         them all the same {}",
        failures.join("; "),
        Secret::VARIABLE
    );
    Ok(fresh)
}

fn open_or_create(path: &Path, fresh: &Secret) -> io::Result<(File, Metadata)> {
    // In a shared folder, another user may have put a link or a pipe under this name.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let open = || File::options().read(true).custom_flags(flags).open(path);
    let file = match open() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            create(path, fresh).and_then(|()| open())
        }
        opened => opened,
    }?;
    let metadata = file.metadata()?;
    match metadata.is_file() && metadata.uid() == user_id() {
        true => Ok((file, metadata)),
        false => Err(io::Error::other("it is not a file of yours")),
    }
}

/// The file appears whole, and of several processes that race, the first one's stays.
fn create(path: &Path, secret: &Secret) -> io::Result<()> {
    let folder = path.parent().expect("it names a file");
    (DirBuilder::new().recursive(true).mode(0o700)).create(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    if !is_private(&file.as_file().metadata()?) {
        return Err(io::Error::other("its file system keeps nothing private"));
    }
    writeln!(file, "{}", secret.reveal())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ => Ok(()),
    }
}

fn read(file: File, metadata: &Metadata) -> Result<Secret> {
    const ADVICE: &str = "delete the file, and a new one is made";
    let mode = metadata.mode() & 0o777;
    ensure!(
        is_private(metadata),
        "other users may know it, since its mode is {mode:o}; {ADVICE}"
    );
    let text = io::read_to_string(file.take(MAX_BYTES)).context(ADVICE)?;
    Secret::new(&text, false).with_context(|| format!("it is empty; {ADVICE}"))
}

fn is_private(metadata: &Metadata) -> bool {
    metadata.uid() == user_id() && metadata.mode() & 0o077 == 0
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn text(paths: &[&PathBuf]) -> String {
        let secret = from_first_usable(paths.iter().copied().cloned()).unwrap();
        assert!(!secret.is_given());
        secret.reveal().to_owned()
    }

    #[test]
    fn those_who_race_to_make_it_get_the_same_private_one() {
        let home = tempfile::tempdir().unwrap();
        for round in 0..10 {
            let (path, start) = (
                home.path().join(format!("{round}/a/token")),
                Barrier::new(8),
            );
            let race = || {
                start.wait();
                text(&[&path])
            };
            let texts = thread::scope(|scope| {
                [(); 8]
                    .map(|()| scope.spawn(race))
                    .map(|t| t.join().unwrap())
            });
            let stored = fs::read_to_string(&path).unwrap();
            assert!(texts.iter().all(|t| t.len() == 64 && t == stored.trim()));
            let folder = path.parent().unwrap();
            let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
            assert_eq!((mode(&path), mode(folder)), (0o600, 0o700));
            assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_place_that_cannot_keep_it_is_passed_over() {
        let home = tempfile::tempdir().unwrap();
        let [known, link, folder, good] =
            ["known", "link", "folder", "good"].map(|name| home.path().join(name));
        let known_text = text(&[&known]);
        symlink(&known, &link).unwrap();
        fs::create_dir(&folder).unwrap();
        for bad in [&known.join("token"), &link, &folder] {
            assert_eq!(text(&[bad, &good]), text(&[&good]));
            let unkept = text(&[bad]);
            assert!(unkept != known_text && unkept != text(&[bad]));
        }
    }

    #[test]
    fn a_file_that_others_could_read_or_an_empty_one_is_refused() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("token");
        for (content, mode, why) in [("s", 0o640, "mode is 640"), ("\n", 0o600, "is empty")] {
            fs::write(&path, content).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
            let error = format!("{:#}", from_first_usable([path.clone()]).unwrap_err());
            assert!(error.contains(why) && error.contains(path.to_str().unwrap()));
        }
    }
}
