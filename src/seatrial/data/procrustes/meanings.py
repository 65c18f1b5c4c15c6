"""What each metric and table means. Help and suite validation read this, so it imports nothing."""

METRICS = {
    "rms_residual": "The root mean squared distance of all pairs, outliers too, in the units of Y.",
    "relative_residual": "The residual without the outliers, as a share of the radius of Y's matched rows.",
    "trusted": "1 if the matching can be trusted, else 0.",
    "clear_share": "The share of pairs whose squared distance is under half the runner-up's.",
    "contrast": "How far a typical partner leads its runner-up, as a multiple of chance. Trust needs 1.4 or more.",
    "outlier_share": "The share of pairs that lie too far apart or are not confirmed. The map is fitted without them.",
    "scale": "The factor that carries X to the units of Y: 1 unless a scale is fitted.",
}
TABLES = {"matching": "Each pair of rows, its distance under the map, and that of the next best partner."}
