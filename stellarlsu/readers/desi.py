"""DESI coadds and exposures."""

import glob

import numpy as np

from stellarlsu.core.batch import Batch
from stellarlsu.core.fits import Fits
from stellarlsu.core.identifiers import strip_extensions
from stellarlsu.plugins.reader import Reader
from stellarlsu.plugins.source import Source
from stellarlsu.readers._segments import group_by_star
from stellarlsu.readers._surveys import (
    SURVEY_FLUX_UNIT,
    Arm,
    convert_pipeline_redshift,
    merge_arms,
    open_redshift_file,
)

_ARM_NAMES = ("B", "R", "Z", "BRZ")
_RESOLVING_POWER = 3000
_FIBERMAP_COLUMN_BY_KEY = {"ra": "TARGET_RA", "dec": "TARGET_DEC", "mjd": "MJD"}
_ORIGINS = {
    **dict.fromkeys(
        ("wavelength", "unit", "flux", "errors", "medium", "frame"), "DESI's data model"
    ),
    **dict.fromkeys(("position", "date", "pieces"), "the FIBERMAP"),
    "mask": "any mask bit, or zero inverse variance",
    "velocity": "redrock's Z",
    "resolving power": "DESI's nominal value",
}


class DESIReader(Reader):
    """Reads DESI ``coadd`` and ``spectra`` files, merging the arms."""

    priority = 10

    def identify(self, source: Source) -> bool:
        hdu_names = {hdu.name for hdu in source.fits}
        has_arm = any(f"{arm_name}_WAVELENGTH" in hdu_names for arm_name in _ARM_NAMES)
        return "FIBERMAP" in hdu_names and has_arm

    def read(self, source: Source) -> Batch:
        fits, fibermap = source.fits, source.fits["FIBERMAP"]
        arm_names = [name for name in _ARM_NAMES if fits.get(f"{name}_WAVELENGTH")]
        arm_names = ["BRZ"] if "BRZ" in arm_names else arm_names
        wavelength, flux, ivar = merge_arms([_read_arm(fits, name) for name in arm_names])
        if "OBJTYPE" in fibermap.columns:
            ivar[np.isin(fibermap.column("OBJTYPE"), ("SKY", "BAD", "NON"))] = 0
        target_ids = list(map(str, fibermap.column("TARGETID").tolist()))
        velocity_by_target = _read_redrock_velocities(source)
        info = {"id": target_ids, "targetid": target_ids, "star": target_ids}
        info["rv_frame"] = ["barycentric"] * len(target_ids)
        for key, column_name in _FIBERMAP_COLUMN_BY_KEY.items():
            if column_name in fibermap.columns:
                info[key] = fibermap.column(column_name).tolist()
        source.origins |= _ORIGINS
        batch = Batch.create(
            wavelength,
            flux,
            ivar=ivar,
            velocity=[velocity_by_target.get(target_id, np.nan) for target_id in target_ids],
            resolving_power=_RESOLVING_POWER,
            medium="vacuum",
            flux_unit=SURVEY_FLUX_UNIT,
            info=info,
        )
        # A ``spectra`` file has one row per exposure of a target.
        star_keys = [target_id if int(target_id) > 0 else None for target_id in target_ids]
        return group_by_star(batch, star_keys)[0]


def _read_arm(fits: Fits, arm_name: str) -> Arm:
    wavelength, flux, ivar = (
        fits[f"{arm_name}_{suffix}"].image() for suffix in ("WAVELENGTH", "FLUX", "IVAR")
    )
    if mask_hdu := fits.get(f"{arm_name}_MASK"):
        ivar = np.where(mask_hdu.image() == 0, ivar, 0)
    return Arm(wavelength.astype(float), np.atleast_2d(flux), np.atleast_2d(ivar))


def _read_redrock_velocities(source: Source) -> dict[str, float]:
    """Return the velocities in km/s by TARGETID, from the redrock file or else from ``source``."""
    name_suffix = glob.escape(strip_extensions(source.path.name).partition("-")[2])
    redshift_source = open_redshift_file(source, f"redrock-{name_suffix}.fits*") or source
    if (table := redshift_source.fits.get("REDSHIFTS")) is None:
        return {}
    is_reliable = table.column("ZWARN") == 0 if "ZWARN" in table.columns else True
    velocities = convert_pipeline_redshift(table.column("Z"), table.column("ZERR"), is_reliable)
    return dict(zip(map(str, table.column("TARGETID").tolist()), velocities, strict=True))
