//! This machine's copies of the surveyed files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::blocks::Blocks;
use super::merged::Survey;
use super::scan::SurveyedFile;
use crate::data::source::{
    CHANGED_ADVICE, DataFile, FULL_HASH_BYTES, FileName, Lister, Split, list_again, locate_file,
};
use crate::distributed::follow::{Listing, Stamp, listed_file};
use crate::job::{DataRoot, Job, TextEncoding};

/// Of a large data set, a worker compares so many files before it begins. The others wait
/// until it reads them.
pub const COMPARED_FILES: usize = 8;

/// Whether the job can go on with the files under `root`. Followed ones may have been deleted.
pub fn check_files(job: &Job, survey: &Survey, root: &DataRoot) -> Result<()> {
    let mut survey = survey.clone();
    (survey.files).retain(|file| !job.follows() || file.name.split == Split::Eval);
    surveyed_files(job, &survey, root, FULL_HASH_BYTES, usize::MAX).map(drop)
}

/// In the survey's order, each known by its name and size, and up to `compared` of them by their
/// content. Files that have appeared since are left out.
pub fn surveyed_files(
    job: &Job,
    survey: &Survey,
    root: &DataRoot,
    mut hash_budget: u64,
    compared: usize,
) -> Result<Vec<DataFile>> {
    let listed = list_again(&job.with_fixed_files(), root)?;
    let (listed, found): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
    let mut unused = Vec::from_iter(found.into_iter().map(Some));
    let (mut copies, mut new_paths) = (Vec::new(), Vec::new());
    let is_followed = |file: &SurveyedFile| job.follows() && file.name.split == Split::Train;
    let (followed, fixed) = survey
        .files
        .split_at(survey.files.partition_point(is_followed));
    // Only their blocks are checked, so that rows added at a file's end do not stop the job.
    let mut listing = None;
    for file in followed {
        let copy = locate_file(job, root, &file.name).or_else(|error| {
            let listing = listing.get_or_insert_with(|| Lister::default().list(job, root, 0));
            (listing.as_ref().ok())
                .and_then(|listing| moved(job, root, file, listing))
                .ok_or(error)
        })?;
        let encoding = file.encoding;
        copies.push(DataFile { encoding, ..copy });
    }
    let stride = fixed.len().div_ceil(compared);
    for (at, (file, position)) in fixed.iter().zip(positions(fixed, &listed)?).enumerate() {
        let FileName {
            split, name, size, ..
        } = &file.name;
        let mut copy = unused[position].take().expect("positions differ");
        copy.encoding = file.encoding;
        new_paths.extend(file.fingerprint.drop_new_images(&mut copy));
        ensure!(
            copy.size == *size || copy.images.is_some(),
            "{split}: {name} has {} bytes, but had {size} when the job first saw it; {CHANGED_ADVICE}",
            copy.size
        );
        ensure!(
            file.blocks.is_consistent() && file.held_out.iter().all(Blocks::is_consistent),
            "the stored survey of {name} is damaged; use another model_dir"
        );
        ensure!(
            at % stride != 0 || file.fingerprint.matches(&copy, &mut hash_budget)?,
            changed(&copy.path)
        );
        copies.push(copy);
    }
    new_paths.extend(unused.into_iter().flatten().map(|file| file.path));
    if let Some(first) = new_paths.first() {
        tracing::warn!(
            "leaving out {} file(s) that appeared after the job started, such as {}; to train on them, start a job in another model_dir",
            new_paths.len(),
            first.display()
        );
    }
    Ok(copies)
}

/// A followed file under another name. A move keeps its size and time.
fn moved(job: &Job, root: &DataRoot, file: &SurveyedFile, listing: &Listing) -> Option<DataFile> {
    let is_alike =
        |stamp: &Stamp| (stamp.size, Some(stamp.modified)) == (file.name.size, file.name.modified);
    let alike = listing.changed.iter().filter(|(_, stamp)| is_alike(stamp));
    alike
        .filter_map(|(key, stamp)| locate_file(job, root, &(&listed_file(key, *stamp)).into()).ok())
        .find(|copy| file.fingerprint.matches(copy, &mut 0).unwrap_or(false))
}

impl Survey {
    /// Tells a file that is given to the trained model how the job's own files were written.
    pub(in crate::data) fn recognise(&self, file: &mut DataFile) {
        let is_it = |name: &FileName| name.size == file.size && file.path.ends_with(&name.name);
        let own = self.files.iter().find(|own| is_it(&own.name));
        self.expect_alike(file);
        file.encoding = own.and_then(|own| own.encoding).or(file.encoding);
    }

    /// Gives a new file what the job's own have in common.
    pub(super) fn expect_alike(&self, file: &mut DataFile) {
        file.encoding = self.common_encoding();
        file.may_have_points = self.new_text_may_have_points();
    }

    pub(in crate::data) fn new_text_may_have_points(&self) -> bool {
        !self.files.iter().any(|own| own.has_commas_for_both)
    }

    /// That of all its files that are not UTF-8, if they agree.
    fn common_encoding(&self) -> Option<TextEncoding> {
        let mut encodings = self.files.iter().filter_map(|own| own.encoding);
        (encodings.next()).filter(|&first| encodings.all(|other| other == first))
    }
}

/// Where `listed` has each surveyed file.
fn positions(files: &[SurveyedFile], listed: &[FileName]) -> Result<Vec<usize>> {
    let mut by_name = BTreeMap::<_, BTreeSet<_>>::new();
    for (position, file) in listed.iter().enumerate() {
        let namesakes = by_name.entry((file.split, &file.name)).or_default();
        namesakes.insert((file.entry, position));
    }
    let mut positions = Vec::new();
    for FileName {
        split, entry, name, ..
    } in files.iter().map(|file| &file.name)
    {
        let namesakes = by_name.entry((*split, name)).or_default();
        // Two of the job's paths may lead to files of one name, and the paths may have been rewritten.
        let own = namesakes.range((*entry, 0)..).next().or(namesakes.first());
        let chosen = *own.with_context(|| {
            format!("{split}: {name}, which the job started with, is missing; {CHANGED_ADVICE}")
        })?;
        namesakes.remove(&chosen);
        positions.push(chosen.1);
    }
    // A path that leads only to new files was added to the job, and must not be passed over.
    let path_of = |file: &FileName| (file.split, file.entry);
    let used = BTreeSet::from_iter(positions.iter().map(|&at| path_of(&listed[at])));
    if let Some(added) = listed.iter().find(|file| !used.contains(&path_of(file))) {
        let FileName { split, name, .. } = added;
        bail!("{split}: {name} was not there when the job started; {CHANGED_ADVICE}");
    }
    Ok(positions)
}

pub fn changed(path: &Path) -> String {
    format!(
        "{} differs in content from the file that the job first saw; {CHANGED_ADVICE}",
        path.display()
    )
}
