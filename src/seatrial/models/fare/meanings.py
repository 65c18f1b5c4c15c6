"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

ENROLMENT_METRICS = {
    "false_alarm_rate": "The share of honest images that this detector will reject.",
    "sensitivity": "The share of slightly blurred, noisy or recompressed copies that it rejects.",
    "enrolled_images": "The distinct images that were used.",
    "calibration_images": "Those of them that were held out to set the threshold.",
}
ENROLMENT_TABLES = {
    "sensitivity": "The share of held-out images that is rejected after each alteration.",
    "images": "What became of each file.",
}
AUDIT_METRICS = {
    "p_value": "Small if the stream is not all from the enrolled generator. It holds at any length of the stream.",
    "rejected_share": "The share of the stream's images that are rejected, each on its own.",
    "least_swapped_share": "With 95% confidence, at least this share of the stream is not as enrolled.",
    "changed_share": "The share of the readable files with a size, colour or compression that was not enrolled.",
    "judged_images": "The new images in the stream, near copies among them.",
    "unjudged_share": "The share of the files that are unreadable, too small, repeated or enrolled.",
}
AUDIT_TABLES = {
    "images": "Each file's verdict, the most suspicious first.",
    "deliveries": "The files by size, colour and compression.",
}
