package dev.ptero

import org.junit.Assert.assertEquals
import org.junit.Assert.assertNull
import org.junit.Assert.assertTrue
import org.junit.Test
import java.io.File
import java.util.zip.ZipEntry
import java.util.zip.ZipOutputStream

class DspLibrariesTest {
    private fun writeApk(content: String) =
        ZipOutputStream(File("base.apk").outputStream()).use { zip ->
            for (name in listOf("libQnnHtp.so", "libQnnHtpV73Skel.so", "libQnnHtpV75Skel.so")) {
                zip.putNextEntry(ZipEntry("lib/arm64-v8a/$name"))
                zip.write("$content $name".toByteArray())
            }
        }

    @Test
    fun theSkelIsCopiedOutOfAnApkAndAgainAfterAnUpdate() {
        val cache = File("cache")
        val skels = { generation: Int? ->
            DspLibraries
                .skelFolder("base.apk!/lib/arm64-v8a", generation, cache)
                ?.listFiles()
                ?.map { it.readText() }
                ?.sorted()
        }
        writeApk("old")
        assertEquals(listOf("old libQnnHtpV73Skel.so", "old libQnnHtpV75Skel.so"), skels(null))
        assertEquals(listOf("old libQnnHtpV75Skel.so"), skels(75))
        writeApk("new")
        assertEquals(listOf("new libQnnHtpV75Skel.so"), skels(75))
        assertEquals(1, cache.list()!!.size)
        assertNull(skels(79))
    }

    @Test
    fun bothVariablesNameTheFolderOfTheSkelFirst() {
        assertTrue(File(Native.call("library_path") as String).run { isFile && name == "libptero_jni.so" })
        val folder = File("libraries").absoluteFile.apply { mkdir() }
        File(folder, "libQnnHtpV75Skel.so").createNewFile()
        DspLibraries.prepare(File("m.pte"), folder.path)
        assertEquals(List(2) { "$folder;/given" }, DspLibraries.variables)
    }
}
