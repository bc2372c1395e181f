<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="dev.ptero">
    <uses-sdk android:minSdkVersion="30" />

    <application>
        <!-- The way to the NPU. It is not required, so that the app installs on any phone and can run the twin there. -->
        <uses-native-library android:name="libcdsprpc.so" android:required="false" />
    </application>
</manifest>
