package dev.ptero

/** Whether a file can run on a chip, and why. */
public class Fit internal constructor(
    @get:JvmName("fits") public val fits: Boolean,
    public val reason: String,
) {
    override fun toString(): String = reason
}

/** A Snapdragon. */
public class Chip internal constructor(
    json: Json,
) {
    /** The part number, such as `SM8650`, as `ptero export --soc` takes it. */
    public val name: String = json.text("name")

    /** Of its NPU, such as 75. */
    public val generation: Int = json.int("generation")

    /** The NPU's on-chip memory. */
    public val vtcmMegabytes: Int = json.int("vtcm_mb")

    /** Such as `Snapdragon 8 Gen 3`. */
    public val otherNames: List<String> = json.list("other_names").map { it as String }

    /** Whether this chip loads a file whose report has this `soc` and this `sdk_version`. The file is not needed. */
    @JvmOverloads
    public fun fit(
        soc: String,
        sdkVersion: String? = null,
    ): Fit {
        val packaged = DspLibraries.packaged?.release
        val json = Native.call("fit", "device" to name, "soc" to soc, "sdk_version" to sdkVersion, "packaged" to packaged) as Json
        return Fit(json["fits"] as Boolean, json.text("reason"))
    }

    /** Of the chips that you have files for, the one whose file suits this chip best, or null if none fits. */
    @JvmOverloads
    public fun bestOf(
        socs: List<String>,
        sdkVersion: String? = null,
    ): String? =
        socs
            .filter { fit(it, sdkVersion).fits }
            .maxWithOrNull(compareBy({ named(it).name == name }, { named(it).generation }, { named(it).vtcmMegabytes }))

    override fun toString(): String = name

    public companion object {
        /** Takes any name that `ptero chips` lists. */
        @JvmStatic
        public fun named(name: String): Chip = Chip(Native.call("chip", "name" to name) as Json)
    }
}

/** The phone that the app runs on. Nothing here loads a model or Qualcomm's libraries. */
public object Device {
    /** Its chip. Null if that is no Snapdragon that ptero knows, or if the system does not say, as may happen before Android 12. */
    @JvmStatic
    public val chip: Chip? by lazy { if (Native.isAvailable) (Native.call("chip") as Json?)?.let(::Chip) else null }

    /** Like [Chip.fit], for this phone. */
    @JvmStatic
    @JvmOverloads
    public fun fit(
        soc: String,
        sdkVersion: String? = null,
    ): Fit = chip?.fit(soc, sdkVersion) ?: Fit(false, "this device's chip is no Snapdragon that ptero knows; use the twin")
}
