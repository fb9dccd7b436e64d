//! When a member sets out to lead.

use tracing::info;

use super::{Node, TAKEOVER_GRACE};
use crate::control::Opening;
use crate::control::leader::Leader;

impl Node {
    pub(super) fn stand_for_leader(&mut self) {
        let (settings, now) = (&self.settings, self.links.io.now);
        let Some(member) = &self.member else { return };
        if self.leader.is_some()
            || self.evaluator.is_some()
            || self.ending.is_some()
            || now < self.next_candidacy
        {
            return;
        }
        let vacant = member
            .vacant_since()
            .filter(|_| member.reaches_shards(&self.links));
        let is_due = if !settings.is_chief {
            member.job().is_some() && vacant.is_some_and(|since| now - since >= TAKEOVER_GRACE)
        } else if self.terms == 0 {
            // Without a model_dir, shard 0 says whether a running job has one.
            settings.model_dir.is_some() || member.has_notice()
        } else {
            vacant.is_some()
        };
        if !is_due {
            return;
        }
        if !settings.is_chief {
            info!("the leader is gone; offering to take its place");
        }
        let running = member.job();
        let opening = Opening {
            model_dir: settings
                .model_dir
                .clone()
                .or(running.map(|job| job.model_dir.clone())),
            job: settings.job.clone().filter(|_| settings.is_chief),
            job_id: running
                .filter(|_| !settings.is_chief)
                .map(|job| job.id.clone()),
            data_root: settings.data_root.clone(),
            has_data: settings.job.as_ref().is_some_and(|job| settings.works(job)),
            cluster: match member.shards()[0].address.as_str() {
                "" => format!("process {:016x}", settings.incarnation),
                address => address.to_owned(),
            },
        };
        self.terms += 1;
        let shards = member.shards().to_vec();
        self.leader = Some(Leader::new(
            self.terms,
            opening,
            shards,
            settings,
            &mut self.links,
        ));
    }
}
